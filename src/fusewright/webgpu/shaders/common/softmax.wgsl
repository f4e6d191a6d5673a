// `find_peak_and_weight()` declares `found`: a row's highest score and its Σ exp(score − highest), from one pass.
// The shader defines `score(i, left)`, and the row's `base`.
#from "common/tensors.wgsl" import along_row with context

#macro find_peak_and_weight()
    var peak = LOWEST;
    var weight = 0.0;
#call along_row("score(base + c, left)")
    let inside = LANES < vec4i(left);
    let highest = max(peak, max4(select(vec4f(LOWEST), value, inside)));
    weight = weight * decay(vec4f(peak - highest)).x + sum4(select(vec4f(), decay(value - highest), inside));
    peak = highest;
#endcall
    let overall = group_max(vec4f(peak, 0.0, 0.0, 0.0)).x;
    let found = vec2f(overall, total_of(vec4f(weight * decay(vec4f(peak - overall)).x, 0.0, 0.0, 0.0)));
#endmacro
