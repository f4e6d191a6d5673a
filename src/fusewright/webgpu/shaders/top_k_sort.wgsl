// Sorts each row's `selected` elements. A thread finds the position of one by counting those that rank before it.
#from "common/tensors.wgsl" import bind with context
#include "common/sort_keys.wgsl"
#for name in ("selected", "values", "indices")
{{ bind(name) }}
#endfor

fn run(group: i32, tid: i32) {
    if group * THREADS + tid >= p.count {
        return;
    }
    let row = (group * THREADS + tid) / p.k;
    let index = selected_load(group * THREADS + tid);
    let key = load_key(row, index);
    var position = row * p.k;
    for (var j = 0; j < p.k; j++) {
        let other = selected_load(row * p.k + j);
        let other_key = load_key(row, other);
        position += i32(other_key > key || (other_key == key && other < index));
    }
    values_store(position, x_load(row * p.width + index));
    indices[position] = index;
}
