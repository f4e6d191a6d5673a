// out[c, i] = bias[c] + Σ weight[c, j] · x[c, i + j − pad_left]
// With the taps FLIPPED, it is the gradient of x.
#from "common/tensors.wgsl" import bind with context
#for name in ("x", "weight", "bias", "out")
{{ bind(name) }}
#endfor

fn run(group: i32, tid: i32) {
    let i = group * THREADS + tid;
    if i >= p.count {
        return;
    }
    let channel = i / p.length % p.channels;
    let first = i % p.length - p.pad_left;
    var acc = {{ "bias_load(channel)" if "bias" in tensors else "0.0" }};
    for (var j = max(-first, 0); j < min(p.kernel_size, p.length - first); j++) {
        let tap = {{ "p.kernel_size - 1 - j" if FLIPPED else "j" }};
        acc += weight_load(channel * p.kernel_size + tap) * x_load(i - p.pad_left + j);
    }
    out_store(i, acc);
}
