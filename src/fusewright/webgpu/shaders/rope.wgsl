// out = x · cos + partner · sin, where channel d pairs with d ± rotated / 2. The gradient is its transpose.
#from "common/tensors.wgsl" import bind with context
#for name in ("x", "cosines", "sines", "out")
{{ bind(name) }}
#endfor

fn run(group: i32, t: i32) {
    let i = group * THREADS + t;
    if i >= p.count {
        return;
    }
    let d = i % p.channels;
    var value = x_one(i);
    if d < p.rotated {
        let line = i / p.channels;
        let angle = (line / (p.heads * p.tokens) % p.batches * p.tokens + line % p.tokens) * p.rotated + d;
        let early = d < p.rotated / 2;
        let apart = select(-p.rotated / 2, p.rotated / 2, early);
#if TRANSPOSED
        let sine = select(-1.0, 1.0, early) * sines_one(angle + apart);
#else
        let sine = select(1.0, -1.0, early) * sines_one(angle);
#endif
        value = value * cosines_one(angle) + x_one(i + apart) * sine;
    }
    out_set(i, value);
}
