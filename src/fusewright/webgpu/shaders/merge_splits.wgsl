// Combines the splits of `decode_attention.wgsl`. Each has stored its unnormalised output, then its row max and row sum.
#from "common/tensors.wgsl" import bind with context
#include "common/math.wgsl"
{{ bind("partials", true) }}
{{ bind("out", HEAD_DIM % 4 == 0) }}

const PADDED_DIM = {{ (HEAD_DIM + 3) // 4 * 4 }};

fn run(head: i32, tid: i32) {
    var row_max = LOWEST;
    var row_sum = 0.0;
    var acc = vec4f();
    for (var first = 0; first < p.num_splits; first += 4) {
#for u in range(4)
        {
            let base = (min(first + {{ u }}, p.num_splits - 1) * p.num_heads + head) * (PADDED_DIM + 4);
            let remaining = p.num_splits - first - {{ u }};
            let max_sum = partials_load4(base + PADDED_DIM, 4);
            let new_max = max(row_max, max_sum.x);
            let alphas = safe_exp(vec4f(row_max - new_max, max_sum.x - new_max, 0.0, 0.0));
            acc = acc * alphas.x + partials_load4(base + min(4 * tid, PADDED_DIM), remaining) * alphas.y;
            row_sum = row_sum * alphas.x + select(0.0, max_sum.y, remaining > 0) * alphas.y;
            row_max = new_max;
        }
#endfor
    }
    out_store4((p.row * p.num_heads + head) * {{ HEAD_DIM }} + 4 * tid, {{ HEAD_DIM }} - 4 * tid, acc / row_sum);
}
