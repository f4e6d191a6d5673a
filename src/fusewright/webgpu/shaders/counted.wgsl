// 1 for each label that is not ignored, and else 0.
#from "common/tensors.wgsl" import bind with context
{{ bind("labels") }}
{{ bind("out") }}

fn run(group: i32, t: i32) {
    let i = group * THREADS + t;
    if i < p.count {
        out_set(i, f32(labels_one(i) != p.ignored));
    }
}
