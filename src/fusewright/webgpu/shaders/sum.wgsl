// out[outer, parts, inner] = factor · Σ x[outer, count, inner], each part over its own stretch of the middle.
#from "common/tensors.wgsl" import bind with context
{{ bind("x") }}
{{ bind("out") }}

const COLUMNS = {{ COLUMNS }};
const DOWN = THREADS / COLUMNS;
var<workgroup> sums: array<f32, THREADS>;

fn run(group: i32, t: i32) {
    let across = ceil_div(p.inner, COLUMNS);
    let column = group % across * COLUMNS + t % COLUMNS;
    let part = group / across;
    let first = part % p.parts * DOWN * {{ PER_THREAD }} + t / COLUMNS;
    var total = 0.0;
    for (var step = 0; step < {{ PER_THREAD }}; step += 4) {
        let i = first + (step + LANES) * DOWN;
        let at = (part / p.parts * p.count + i) * p.inner + column;
        let value = select(vec4f(), vec4f(x_one(at.x), x_one(at.y), x_one(at.z), x_one(at.w)), i < vec4i(p.count));
        total += sum4({{ "value * value" if TERM == "square" else "value" }});
    }
    sums[t] = total;
    for (var half = THREADS / 2; half >= COLUMNS; half /= 2) {
        workgroupBarrier();
        if t < half {
            sums[t] += sums[t + half];
        }
    }
    if t < COLUMNS && column < p.inner {
        out_set(part * p.inner + column, sums[t] * p.factor);
    }
}
