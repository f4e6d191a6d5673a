// out = x · cos + rotate_half(x) · sin, where element d pairs with d ± rotary_dim / 2. BACKWARD applies the transpose.
#from "common/tensors.wgsl" import bind with context
#for name in ("x", "cosines", "sines", "out")
{{ bind(name) }}
#endfor

fn run(group: i32, tid: i32) {
    let i = group * THREADS + tid;
    if i >= p.count {
        return;
    }
    let d = i % p.head_dim;
    var value = x_load(i);
    if d < p.rotary_dim {
        let row = i / p.head_dim;
        let angle = (row / (p.num_heads * p.seqlen) % p.cos_batch_size * p.seqlen + row % p.seqlen) * p.rotary_dim + d;
        let first_half = d < p.rotary_dim / 2;
        let partner_offset = select(-p.rotary_dim / 2, p.rotary_dim / 2, first_half);
#if BACKWARD
        let sine = select(-1.0, 1.0, first_half) * sines_load(angle + partner_offset);
#else
        let sine = select(1.0, -1.0, first_half) * sines_load(angle);
#endif
        value = value * cosines_load(angle) + x_load(i + partner_offset) * sine;
    }
    out_store(i, value);
}
