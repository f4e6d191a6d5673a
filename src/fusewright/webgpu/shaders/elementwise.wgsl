// out = FORMULA(a, b, c). An operand is a number, a tensor like out, or one that is SPREAD over it.
// Buffers are padded, so the last vector may be read and written whole.
#from "common/tensors.wgsl" import bind with context
#include "common/functions.wgsl"
{{ bind("out", true) }}

#for x in OPERANDS
{{ bind(x, x not in SPREAD) }}
fn operand_{{ x }}(i: i32) -> vec4f {
#if x in SPREAD
    var rest = i + LANES;
    var at = vec4i();
#for d in range(DIMS)
    at += rest % p.size{{ d }} * p.{{ x }}{{ d }};
    rest /= p.size{{ d }};
#endfor
    return vec4f({{ x }}_one(at.x), {{ x }}_one(at.y), {{ x }}_one(at.z), {{ x }}_one(at.w));
#elif x in tensors
    return {{ x }}_at(i, 4);
#else
    return vec4f(p.{{ x }});
#endif
}
#endfor

fn formula({% for x in OPERANDS %}{{ x }}: vec4f, {% endfor %}) -> vec4f {
    return {{ {
        "add": "a + b",
        "sub": "a - b",
        "mul": "a * b",
        "add_product": "a + b * c",
        "squared_difference": "(a - b) * (a - b)",
        "scaled_difference": "(a - b) * c",
        "per_count": "a / max(b, vec4f(1.0))",
        "sqrt": "sqrt(a)",
        "clip_factor": "select(min(b / (a + 1e-6), vec4f(1.0)), a, is_nan(a))",
        "relu": "select(max(a, vec4f()), a, is_nan(a))",
        "relu_backward": "select(b, vec4f(), a <= vec4f())",
        "silu": "silu(a)",
        "swiglu": "silu(a) * b",
        "silu_backward": "b * c * sigmoid(a) * (1.0 + a * sigmoid(-a))",
    }[FORMULA] }};
}

fn run(group: i32, t: i32) {
    let i = 4 * (group * THREADS + t);
    if i < p.count {
        out_put(i, 4, formula({% for x in OPERANDS %}operand_{{ x }}(i), {% endfor %}));
    }
}
