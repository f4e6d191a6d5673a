// The indices of a row's k largest elements, for `top_k_sort.wgsl` to sort. Ties go to the lowest indices.
#from "common/tensors.wgsl" import bind with context
#include "common/select.wgsl"
{{ bind("selected") }}

fn mass_of(keys: vec4u, weighted: bool) -> vec4f { return vec4f(1.0); }

fn run(group: i32, tid: i32) {
    row = group;
    let kth = search(f32(p.k - 1), false, 1u, 0xffc00000u);
    var higher = exclusive_count(kth.key + 1u, 0xffffffffu);
    var equal = i32(kth.mass) + exclusive_count(kth.key, kth.key);
    for (var chunk = thread_chunks().x; chunk < thread_chunks().y; chunk++) {
        if chunk_max(chunk) < kth.key {
            continue;
        }
        for (var i = 32 * chunk; i < min(32 * chunk + 32, p.width); i++) {
            let key = load_key(row, i);
            if key > kth.key {
                selected[row * p.k + higher] = i;
                higher++;
            } else if key == kth.key && equal < p.k {
                selected[row * p.k + equal] = i;
                equal++;
            }
        }
    }
}
