// One step of AdamW, as PyTorch takes it. The rates are 1 − β, and the logs log β.
#from "common/tensors.wgsl" import bind with context
#for name in ("param", "grad", "exp_avg", "exp_avg_sq")
{{ bind(name, true) }}
#endfor
{{ bind("lr") }}
{{ bind("step_count") }}

// 1 − exp(x), which near 0 would cancel.
fn complement(x: vec2f) -> vec2f {
    let near = -x * (1.0 + x / 2.0 * (1.0 + x / 3.0 * (1.0 + x / 4.0 * (1.0 + x / 5.0 * (1.0 + x / 6.0)))));
    return select(1.0 - exp(max(x, vec2f(-80.0))), near, x > vec2f(-0.25));
}

fn run(group: i32, t: i32) {
    let i = 4 * (group * THREADS + t);
    if i >= p.count {
        return;
    }
    let old = param_at(i, 4);
    let g = grad_at(i, 4);
    var first = exp_avg_at(i, 4);
    var second = exp_avg_sq_at(i, 4);
    first += p.rate1 * (g - first);
    second = (1.0 - p.rate2) * second + p.rate2 * g * g;
    let rate = {{ "lr_one(0)" if "lr" in tensors else "p.lr" }};
    let bias = complement(vec2f(p.log1, p.log2) * {{ "step_count_one(0)" if "step_count" in tensors else "p.step_count" }});
    exp_avg_put(i, 4, first);
    exp_avg_sq_put(i, 4, second);
    param_put(i, 4, old * (1.0 - rate * p.decay) - rate / bias.x * first / (sqrt(second / bias.y) + p.eps));
}
