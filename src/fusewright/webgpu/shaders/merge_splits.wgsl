// Joins the splits of `decode_attention`. Each has left its weighted values, then its peak and its weight.
#from "common/tensors.wgsl" import bind with context
#include "common/functions.wgsl"
{{ bind("splits", true) }}
{{ bind("out", D % 4 == 0) }}

const PADDED = {{ (D + 3) // 4 * 4 }};

fn run(head: i32, t: i32) {
    var peak = LOWEST;
    var weight = 0.0;
    var total = vec4f();
    for (var first = 0; first < p.splits; first += 4) {
#for u in range(4)
        {
            let base = (min(first + {{ u }}, p.splits - 1) * p.heads + head) * (PADDED + 4);
            let left = p.splits - first - {{ u }};
            let found = splits_at(base + PADDED, 4);
            let highest = max(peak, found.x);
            let shares = decay(vec4f(peak - highest, found.x - highest, 0.0, 0.0));
            total = total * shares.x + splits_at(base + min(4 * t, PADDED), left) * shares.y;
            weight = weight * shares.x + select(0.0, found.y, left > 0) * shares.y;
            peak = highest;
        }
#endfor
    }
    out_put((p.row * p.heads + head) * {{ D }} + 4 * t, {{ D }} - 4 * t, total / weight);
}
