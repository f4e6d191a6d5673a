// out[id] = Σ grad[token] over the tokens with that id. The first such token sums them all, in order, so the result
// is deterministic and needs no atomics.
#from "common/tensors.wgsl" import bind with context
{{ bind("ids") }}
{{ bind("grad", ALIGNED) }}
{{ bind("out", ALIGNED) }}

fn run(group: i32, tid: i32) {
    let groups_per_token = ceil_div(p.width, 4 * THREADS);
    let token = group / groups_per_token;
    let c = 4 * (group % groups_per_token * THREADS + tid);
    let id = ids_load(token);
    if c >= p.width || id < 0 || id >= p.rows {
        return;
    }
    for (var earlier = token - 1; earlier >= 0; earlier--) {
        if ids_load(earlier) == id {
            return;
        }
    }
    var acc = vec4f();
    for (var later = token; later < p.num_tokens; later++) {
        if ids_load(later) == id {
            acc += grad_load4(later * p.width + c, p.width - c);
        }
    }
    out_store4(id * p.width + c, p.width - c, acc);
}
