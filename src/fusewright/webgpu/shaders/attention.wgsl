// out = softmax(scores) · v, with the softmax kept up to date tile by tile. For the backward pass, `record` gets
// each query's highest score, the log of its sum of weights, and where its keys start and stop.
#from "common/tensors.wgsl" import bind with context
#include "common/attention.wgsl"
#set SLABS = range((CHANNELS + 63) // 64)
{{ bind("out", ALIGNED) }}
{{ bind("record", true) }}
{{ bind("borders") }}

// The keys that causality, the window and the documents leave to a query.
fn run_of(query: i32) -> vec2i {
    let i = min(query, p.queries - 1);
    var keys = vec2i(max(i + p.shift - p.before, 0), min(i + p.shift + p.after + 1, p.keys));
#if "borders" in tensors
    var range = vec2i(0, p.documents);
    while range.y - range.x > 1 {
        let middle = (range.x + range.y) / 2;
        range = select(vec2i(range.x, middle), vec2i(middle, range.y), borders_one(middle) <= i);
    }
    keys = vec2i(max(keys.x, borders_one(range.x)), min(keys.y, borders_one(range.y)));
#endif
    return keys;
}

// Over the 16 threads that share these four rows.
fn across_row(own: vec4f, adding: bool) -> vec4f {
    put(quad_x(), quad_y(), own);
    workgroupBarrier();
    var result = stage[0][0][quad_y()];
#for i in range(1, 16)
    let other{{ i }} = stage[{{ i }} / DEPTHS][{{ i }} % DEPTHS][quad_y()];
    result = select(max(result, other{{ i }}), result + other{{ i }}, adding);
#endfor
    workgroupBarrier();
    return result;
}

// NaN unless the borders climb from 0 to the number of tokens, and else 1.
fn poison() -> vec4f {
#if "borders" in tensors
    var faulty = borders_one(0) != 0 || borders_one(p.documents) != p.keys;
    for (var n = quad_x(); n < p.documents; n += 16) {
        faulty |= borders_one(n) > borders_one(n + 1);
    }
    return select(vec4f(1.0), vec4f(nan()), across_row(vec4f(f32(faulty)), false).x > 0.0);
#else
    return vec4f(1.0);
#endif
}

fn run(group: i32, t: i32) {
    let pair = group % (p.batch * p.heads);
    let batch = pair / p.heads;
    let head = pair % p.heads;
    let first = (ceil_div(p.queries, 64) - 1 - group / (p.batch * p.heads)) * 64;  // the longest first
    let i = first + 4 * quad_y();
#for r in range(4)
    let run{{ r }} = run_of(i + {{ r }});
#endfor
    var peak = vec4f(LOWEST);
    var weight = vec4f();  // of this thread's columns
#for slab in SLABS
    var total{{ slab }} = mat4x4f();
#endfor

    let stop = run_of(first + 63).y;
    for (var tile = run_of(first).x; tile < stop; tile += 64) {
        var weights = q_by_k(rows_of_q(batch, head, first), rows_of_k(batch, head / p.sharing, tile));
        let j = tile + 4 * quad_x() + LANES;
        var highest = peak;
#for r in range(4)
        let s{{ r }} = scores_of(weights[{{ r }}], batch, head, vec4i(i + {{ r }}), j, vec4i(run{{ r }}.x), vec4i(run{{ r }}.y));
        highest[{{ r }}] = max(highest[{{ r }}], max4(select(vec4f(LOWEST), s{{ r }}.value, s{{ r }}.seen)));
#endfor
        highest = across_row(highest, false);
        let fade = decay(peak - highest);
        peak = highest;
#for r in range(4)
        weights[{{ r }}] = select(vec4f(), decay(s{{ r }}.value - peak[{{ r }}]), s{{ r }}.seen);
        weight[{{ r }}] = weight[{{ r }}] * fade[{{ r }}] + sum4(weights[{{ r }}]);
        weights[{{ r }}] *= s{{ r }}.kept;
#for slab in SLABS
        total{{ slab }}[{{ r }}] *= fade[{{ r }}];
#endfor
#endfor
#for slab in SLABS
        total{{ slab }} = weigh_v(total{{ slab }}, weights, rows_of_v(batch, head / p.sharing, tile), {{ 64 * slab }});
#endfor
    }

    weight = across_row(weight, true);
    weight = select(weight, vec4f(1.0), weight == vec4f());  // a query without keys gives 0
    let share = poison() / weight;
#for slab in SLABS
    write_out(rows_of_out(batch, head, first), {{ 64 * slab }}, total{{ slab }}, share);
#endfor
#for r in range(4 if "record" in tensors else 0)
    if quad_x() == 0 && i + {{ r }} < p.queries {
        record_put(4 * (pair * p.queries + i + {{ r }}), 4, vec4f(peak[{{ r }}], log(weight[{{ r }}]), vec2f(run{{ r }})));
    }
#endfor
}
