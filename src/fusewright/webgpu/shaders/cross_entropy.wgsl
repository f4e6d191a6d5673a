// Each row's loss, or else the gradient of its logits x, times that row's `grad`.
#from "common/tensors.wgsl" import along_row, bind with context
#from "common/softmax.wgsl" import find_peak_and_weight with context
#include "common/reduce.wgsl"
#include "common/functions.wgsl"
{{ bind("x", ALIGNED) }}
{{ bind("out", ALIGNED) }}
#for name in ("labels", "grad", "losses")
{{ bind(name) }}
#endfor

fn capped(logits: vec4f) -> vec4f {
    return {{ "p.softcap * safe_tanh(logits / p.softcap)" if CAPPED else "logits" }};
}

fn score(i: i32, left: i32) -> vec4f { return capped(x_at(i, left)); }

fn run(row: i32, t: i32) {
    let base = row * p.width;
    let label = labels_one(row);
    let poison = select(nan(), 1.0, label >= 0 && label < p.width);
{{ find_peak_and_weight() }}
#if "losses" in tensors
    var loss = found.x - capped(vec4f(x_one(base + clamp(label, 0, p.width - 1)))).x;
    if p.smoothing > 0.0 {
        var gaps = vec4f();
#call along_row("score(base + c, left)", again=true)
        gaps += select(vec4f(), found.x - value, LANES < vec4i(left));
#endcall
        loss = (1.0 - p.smoothing) * loss + p.smoothing * total_of(gaps) / f32(p.width);
    }
    if t == 0 {
        losses_set(row, select((loss + log(found.y)) * poison, 0.0, label == p.ignored));
    }
#else
    let factor = grad_one(row) * poison;
#call along_row("score(base + c, left)", again=true)
    let wanted = select(vec4f(), vec4f(1.0 - p.smoothing), c + LANES == vec4i(label));
    let slope = decay(value - found.x) / found.y - wanted - p.smoothing / f32(p.width);
    let through_cap = {{ "1.0 - (value / p.softcap) * (value / p.softcap)" if CAPPED else "1.0" }};
    out_put(base + c, left, select(slope * through_cap * factor, vec4f(), label == p.ignored));
#endcall
#endif
}
