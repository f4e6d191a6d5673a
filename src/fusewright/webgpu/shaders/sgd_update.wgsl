// One step of SGD, as PyTorch takes it.
#from "common/tensors.wgsl" import bind with context
{{ bind("param", true) }}
{{ bind("grad", true) }}
{{ bind("momentum_buffer", true) }}
{{ bind("lr") }}

fn run(group: i32, t: i32) {
    let i = 4 * (group * THREADS + t);
    if i >= p.count {
        return;
    }
    let old = param_at(i, 4);
    var direction = grad_at(i, 4) + p.decay * old;
#if "momentum_buffer" in tensors
    let velocity = p.momentum * momentum_buffer_at(i, 4) + direction;
    momentum_buffer_put(i, 4, velocity);
    direction = {{ "direction + p.momentum * velocity" if NESTEROV else "velocity" }};
#endif
    param_put(i, 4, old - {{ "lr_one(0)" if "lr" in tensors else "p.lr" }} * direction);
}
