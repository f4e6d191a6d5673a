// For each row of the logits x, `out` gets the log-probability of its token, then those of its p.k `top_ids`, and then
// those ids. The first is NaN if the logits hold NaN or +inf. `token_rows`, if bound, says where each row's token is.
#from "common/tensors.wgsl" import for_each_vec4, bind with context
#from "common/softmax.wgsl" import online_softmax with context
#include "common/sort_keys.wgsl"
#include "common/reduce.wgsl"
#include "common/math.wgsl"
#for name in ("tokens", "token_rows", "top_ids", "out")
{{ bind(name) }}
#endfor

fn score(i: i32, remaining: i32) -> vec4f { return x_load4(i, remaining); }

fn run(row: i32, tid: i32) {
    let base = row * p.width;
{{ online_softmax() }}
    var invalid = vec4f();
#call for_each_vec4("score(base + c, remaining)", reuse=true)
    invalid += vec4f(to_keys(value) >= vec4u(KEY_OF_INFINITY));
#endcall
    let is_valid = workgroup_sum_all(invalid) == 0.0;
    let first = row * (1 + 2 * p.k);
    if tid == 0 {
        let token = max(tokens_load({{ "token_rows_load(row)" if "token_rows" in tensors else "row" }}), 0);
        out_store(first, select(nan(), (x_load(base + token) - max_sum.x) - log(max_sum.y), is_valid));
    }
#if "top_ids" in tensors
    for (var i = tid; i < p.k; i += THREADS) {
        let id = top_ids_load(row * p.k + i);
        out_store(first + 1 + i, (x_load(base + id) - max_sum.x) - log(max_sum.y));
        out_store(first + 1 + p.k + i, f32(id));
    }
#endif
}
