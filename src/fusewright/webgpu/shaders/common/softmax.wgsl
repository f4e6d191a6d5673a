// `online_softmax()` declares `max_sum`: the row's max score and its Σ exp(score − max), computed in one pass.
// The shader defines `score(i, remaining)`, and the row's offset `base`.
#from "common/tensors.wgsl" import for_each_vec4 with context

#macro online_softmax()
    var thread_max = LOWEST;
    var thread_sum = 0.0;
#call for_each_vec4("score(base + c, remaining)")
    let mask = LANES < vec4i(remaining);
    let new_max = max(thread_max, max4(select(vec4f(LOWEST), value, mask)));
    thread_sum = thread_sum * safe_exp(vec4f(thread_max - new_max)).x
        + sum4(select(vec4f(), safe_exp(value - new_max), mask));
    thread_max = new_max;
#endcall
    let row_max = workgroup_max(vec4f(thread_max, 0.0, 0.0, 0.0)).x;
    let max_sum = vec2f(row_max, workgroup_sum_all(vec4f(thread_sum * safe_exp(vec4f(thread_max - row_max)).x, 0.0, 0.0, 0.0)));
#endmacro
