// One step of PyTorch's AdamW.
#from "common/tensors.wgsl" import bind with context
#for name in ("param", "grad", "exp_avg", "exp_avg_sq")
{{ bind(name, true) }}
#endfor
{{ bind("lr") }}
{{ bind("step_count") }}

// 1 − exp(x), without cancellation near 0.
fn one_minus_exp(x: vec2f) -> vec2f {
    let series = -x * (1.0 + x / 2.0 * (1.0 + x / 3.0 * (1.0 + x / 4.0 * (1.0 + x / 5.0 * (1.0 + x / 6.0)))));
    return select(1.0 - exp(max(x, vec2f(-80.0))), series, x > vec2f(-0.25));
}

fn run(group: i32, tid: i32) {
    let i = 4 * (group * THREADS + tid);
    if i >= p.count {
        return;
    }
    let param_value = param_load4(i, 4);
    let g = grad_load4(i, 4);
    var m = exp_avg_load4(i, 4);
    var v = exp_avg_sq_load4(i, 4);
    m += p.one_minus_beta1 * (g - m);
    v = (1.0 - p.one_minus_beta2) * v + p.one_minus_beta2 * g * g;
    let learning_rate = {{ "lr_load(0)" if "lr" in tensors else "p.lr" }};
#set step = "step_count_load(0)" if "step_count" in tensors else "p.step_count"
    let bias_correction = one_minus_exp(vec2f(p.log_beta1, p.log_beta2) * {{ step }});
    exp_avg_store4(i, 4, m);
    exp_avg_sq_store4(i, 4, v);
    param_store4(i, 4, param_value * (1.0 - learning_rate * p.weight_decay)
        - learning_rate / bias_correction.x * m / (sqrt(v / bias_correction.y) + p.eps));
}
