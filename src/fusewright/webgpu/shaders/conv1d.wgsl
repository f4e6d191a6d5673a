// out[c, i] = bias[c] + Σ weight[c, j] · x[c, i + j − left]
#from "common/tensors.wgsl" import bind with context
#for name in ("x", "weight", "bias", "out")
{{ bind(name) }}
#endfor

fn run(group: i32, t: i32) {
    let i = group * THREADS + t;
    if i >= p.count {
        return;
    }
    let channel = i / p.length % p.channels;
    let first = i % p.length - p.left;
    var total = {{ "bias_one(channel)" if "bias" in tensors else "0.0" }};
    for (var j = max(-first, 0); j < min(p.taps, p.length - first); j++) {
        total += weight_one(channel * p.taps + j) * x_one(i - p.left + j);
    }
    out_set(i, total);
}
