// One step of PyTorch's SGD.
#from "common/tensors.wgsl" import bind with context
{{ bind("param", true) }}
{{ bind("grad", true) }}
{{ bind("momentum_buffer", true) }}
{{ bind("lr") }}

fn run(group: i32, tid: i32) {
    let i = 4 * (group * THREADS + tid);
    if i >= p.count {
        return;
    }
    let param_value = param_load4(i, 4);
    var update = grad_load4(i, 4) + p.weight_decay * param_value;
#if "momentum_buffer" in tensors
    let velocity = p.momentum * momentum_buffer_load4(i, 4) + update;
    momentum_buffer_store4(i, 4, velocity);
    update = {{ "update + p.momentum * velocity" if NESTEROV else "velocity" }};
#endif
    param_store4(i, 4, param_value - {{ "lr_load(0)" if "lr" in tensors else "p.lr" }} * update);
}
