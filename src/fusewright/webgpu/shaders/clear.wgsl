// out = 0. Buffers are padded to whole vectors.
#from "common/tensors.wgsl" import declare with context
{{ declare("out", "vec4u") }}

fn run(group: i32, tid: i32) {
    if group * THREADS + tid < p.count {
        out[group * THREADS + tid] = vec4u();
    }
}
