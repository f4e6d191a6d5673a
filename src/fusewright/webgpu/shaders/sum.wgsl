// out[outer, splits, inner] = scale · Σ x[outer, count, inner], where each split sums its own range of `count`.
#from "common/tensors.wgsl" import bind with context
{{ bind("x") }}
{{ bind("out") }}

const COLUMNS = {{ COLUMNS }};
const ROWS = THREADS / COLUMNS;
var<workgroup> sums: array<f32, THREADS>;

fn run(group: i32, tid: i32) {
    let column_blocks = ceil_div(p.inner, COLUMNS);
    let column = group % column_blocks * COLUMNS + tid % COLUMNS;
    let out_row = group / column_blocks;
    let first = out_row % p.splits * ROWS * {{ ITEMS_PER_THREAD }} + tid / COLUMNS;
    var acc = 0.0;
    for (var step = 0; step < {{ ITEMS_PER_THREAD }}; step += 4) {
        let i = first + (step + LANES) * ROWS;
        let at = (out_row / p.splits * p.count + i) * p.inner + column;
        let value = select(vec4f(), vec4f(x_load(at.x), x_load(at.y), x_load(at.z), x_load(at.w)), i < vec4i(p.count));
        acc += sum4({{ "value * value" if SQUARE else "value" }});
    }
    sums[tid] = acc;
    for (var half = THREADS / 2; half >= COLUMNS; half /= 2) {
        workgroupBarrier();
        if tid < half {
            sums[tid] += sums[tid + half];
        }
    }
    if tid < COLUMNS && column < p.inner {
        out_store(out_row * p.inner + column, sums[tid] * p.scale);
    }
}
