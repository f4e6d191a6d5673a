// Forward: each row's loss. Backward, if `losses` is not bound: the gradient of the logits x, times the row's `grad`.
#from "common/tensors.wgsl" import for_each_vec4, bind with context
#from "common/softmax.wgsl" import online_softmax with context
#include "common/reduce.wgsl"
#include "common/math.wgsl"
{{ bind("x", ALIGNED) }}
{{ bind("out", ALIGNED) }}
#for name in ("labels", "grad", "losses")
{{ bind(name) }}
#endfor

fn softcap(logits: vec4f) -> vec4f {
    return {{ "p.softcap * safe_tanh(logits / p.softcap)" if HAS_SOFTCAP else "logits" }};
}

fn score(i: i32, remaining: i32) -> vec4f { return softcap(x_load4(i, remaining)); }

fn run(row: i32, tid: i32) {
    let base = row * p.width;
    let label = labels_load(row);
    let nan_if_invalid = select(nan(), 1.0, label >= 0 && label < p.width);
{{ online_softmax() }}
#if "losses" in tensors
    var loss = max_sum.x - softcap(vec4f(x_load(base + clamp(label, 0, p.width - 1)))).x;
    if p.smoothing > 0.0 {
        var smooth_loss = vec4f();
#call for_each_vec4("score(base + c, remaining)", reuse=true)
        smooth_loss += select(vec4f(), max_sum.x - value, LANES < vec4i(remaining));
#endcall
        loss = (1.0 - p.smoothing) * loss + p.smoothing * workgroup_sum_all(smooth_loss) / f32(p.width);
    }
    if tid == 0 {
        losses_store(row, select((loss + log(max_sum.y)) * nan_if_invalid, 0.0, label == p.ignore_index));
    }
#else
    let scale = grad_load(row) * nan_if_invalid;
#call for_each_vec4("score(base + c, remaining)", reuse=true)
    let one_hot = select(vec4f(), vec4f(1.0 - p.smoothing), c + LANES == vec4i(label));
    let grad_score = safe_exp(value - max_sum.x) / max_sum.y - one_hot - p.smoothing / f32(p.width);
    let softcap_grad = {{ "1.0 - (value / p.softcap) * (value / p.softcap)" if HAS_SOFTCAP else "1.0" }};
    out_store4(base + c, remaining, select(grad_score * softcap_grad * scale, vec4f(), label == p.ignore_index));
#endcall
#endif
}
