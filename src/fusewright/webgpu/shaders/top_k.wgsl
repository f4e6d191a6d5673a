// The indices of a row's k highest entries, for `rank` to put in order. Of equal ones, the first are taken.
#from "common/tensors.wgsl" import bind with context
#include "common/ranking.wgsl"
{{ bind("chosen") }}

fn worth(keys: vec4u, by_weight: bool) -> vec4f { return vec4f(1.0); }

fn run(group: i32, t: i32) {
    row = group;
    let last = locate(f32(p.k - 1), false, 1u, 0xffc00000u);
    var higher = count_before(last.key + 1u, 0xffffffffu);
    var equal = i32(last.above) + count_before(last.key, last.key);
    for (var chunk = own_chunks().x; chunk < own_chunks().y; chunk++) {
        if peak_of(chunk) < last.key {
            continue;
        }
        for (var i = 32 * chunk; i < min(32 * chunk + 32, p.width); i++) {
            let key = key_of(row, i);
            if key > last.key {
                chosen[row * p.k + higher] = i;
                higher++;
            } else if key == last.key && equal < p.k {
                chosen[row * p.k + equal] = i;
                equal++;
            }
        }
    }
}
