// out = 0. Buffers hold a whole number of vectors.
#from "common/tensors.wgsl" import declare with context
{{ declare("out", "vec4u") }}

fn run(group: i32, t: i32) {
    if group * THREADS + t < p.count {
        out[group * THREADS + t] = vec4u();
    }
}
