// Packs each query's softmax statistics and δ = Σ grad · out into one tensor, since a shader may bind only eight.
#from "common/tensors.wgsl" import bind with context
{{ bind("grad", ALIGNED) }}
{{ bind("out", ALIGNED) }}
{{ bind("stats", true) }}
{{ bind("stats_delta", true) }}

fn run(group: i32, tid: i32) {
    let row = group * THREADS + tid;
    if row >= p.rows {
        return;
    }
    var delta = vec4f();
    for (var d = 0; d < p.head_dim; d += 4) {
        delta += grad_load4(row * p.head_dim + d, p.head_dim - d) * out_load4(row * p.head_dim + d, p.head_dim - d);
    }
    stats_delta_store4(8 * row, 4, stats_load4(4 * row, 4));
    stats_delta_store4(8 * row + 4, 4, vec4f(sum4(delta)));
}
