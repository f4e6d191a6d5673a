// 1 for each label that is not ignored, and else 0.
#from "common/tensors.wgsl" import bind with context
{{ bind("labels") }}
{{ bind("out") }}

fn run(group: i32, tid: i32) {
    let i = group * THREADS + tid;
    if i < p.count {
        out_store(i, f32(labels_load(i) != p.ignore_index));
    }
}
