// out[id] = Σ grad[token] over the tokens with that id. The first of them adds up the others, in order, so
// that no atomics are needed and the bits are the same every time.
#from "common/tensors.wgsl" import bind with context
{{ bind("ids") }}
{{ bind("grad", ALIGNED) }}
{{ bind("out", ALIGNED) }}

fn run(group: i32, t: i32) {
    let across = ceil_div(p.width, 4 * THREADS);
    let token = group / across;
    let c = 4 * (group % across * THREADS + t);
    let id = ids_one(token);
    if c >= p.width || id < 0 || id >= p.rows {
        return;
    }
    for (var earlier = token - 1; earlier >= 0; earlier--) {
        if ids_one(earlier) == id {
            return;
        }
    }
    var total = vec4f();
    for (var later = token; later < p.tokens; later++) {
        if ids_one(later) == id {
            total += grad_at(later * p.width + c, p.width - c);
        }
    }
    out_put(id * p.width + c, p.width - c, total);
}
