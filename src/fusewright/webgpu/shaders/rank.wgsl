// Puts each row's `chosen` entries in order. A thread finds the place of one by counting those ahead of it.
#from "common/tensors.wgsl" import bind with context
#include "common/keys.wgsl"
#for name in ("chosen", "values", "indices")
{{ bind(name) }}
#endfor

fn run(group: i32, t: i32) {
    if group * THREADS + t >= p.count {
        return;
    }
    let row = (group * THREADS + t) / p.k;
    let index = chosen_one(group * THREADS + t);
    let key = key_of(row, index);
    var place = row * p.k;
    for (var j = 0; j < p.k; j++) {
        let other = chosen_one(row * p.k + j);
        let other_key = key_of(row, other);
        place += i32(other_key > key || (other_key == key && other < index));
    }
    values_set(place, x_one(row * p.width + index));
    indices[place] = index;
}
