// out = q · scale + offset, with one scale and offset for each p.group_size elements of a row.
#from "common/tensors.wgsl" import bind with context
#for name in ("q", "scale", "offset", "out")
{{ bind(name) }}
#endfor

fn run(group: i32, tid: i32) {
    let i = group * THREADS + tid;
    if i < p.count {
        let g = i / p.width * ((p.width - 1) / p.group_size + 1) + i % p.width / p.group_size;
        out_store(i, q_load(i) * scale_load(g) + offset_load(g));
    }
}
