// For each query, its record and δ = Σ grad · out. In one tensor, since a shader may have only eight.
#from "common/tensors.wgsl" import bind with context
{{ bind("grad", ALIGNED) }}
{{ bind("out", ALIGNED) }}
{{ bind("record", true) }}
{{ bind("notes", true) }}

fn run(group: i32, t: i32) {
    let row = group * THREADS + t;
    if row >= p.rows {
        return;
    }
    var products = vec4f();
    for (var d = 0; d < p.channels; d += 4) {
        products += grad_at(row * p.channels + d, p.channels - d) * out_at(row * p.channels + d, p.channels - d);
    }
    notes_put(8 * row, 4, record_at(4 * row, 4));
    notes_put(8 * row + 4, 4, vec4f(sum4(products)));
}
