// out = q · scale + offset, with one scale and offset for each p.size elements of a row.
#from "common/tensors.wgsl" import bind with context
#for name in ("q", "scale", "offset", "out")
{{ bind(name) }}
#endfor

fn run(group: i32, t: i32) {
    let i = group * THREADS + t;
    if i < p.count {
        let g = i / p.width * ((p.width - 1) / p.size + 1) + i % p.width / p.size;
        out_set(i, q_one(i) * scale_one(g) + offset_one(g));
    }
}
