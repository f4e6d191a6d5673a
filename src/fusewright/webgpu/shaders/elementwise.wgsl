// out = FORMULA(a, b, c). An operand is a uniform, a tensor of out's size, or a tensor that is BROADCAST to it.
// Buffers are padded, so the last vector may be loaded and stored whole.
#from "common/tensors.wgsl" import bind with context
#include "common/math.wgsl"
{{ bind("out", true) }}

#for x in OPERANDS
{{ bind(x, x not in BROADCAST) }}
fn operand_{{ x }}(i: i32) -> vec4f {
#if x in BROADCAST
    var rest = i + LANES;
    var at = vec4i();
#for d in range(DIMS)
    at += rest % p.size{{ d }} * p.{{ x }}_stride{{ d }};
    rest /= p.size{{ d }};
#endfor
    return vec4f({{ x }}_load(at.x), {{ x }}_load(at.y), {{ x }}_load(at.z), {{ x }}_load(at.w));
#elif x in tensors
    return {{ x }}_load4(i, 4);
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
        "addcmul": "a + b * c",
        "squared_difference": "(a - b) * (a - b)",
        "scaled_difference": "(a - b) * c",
        "div_by_count": "a / max(b, vec4f(1.0))",
        "sqrt": "sqrt(a)",
        "clip_factor": "select(min(b / (a + 1e-6), vec4f(1.0)), a, is_nan(a))",
        "relu": "select(max(a, vec4f()), a, is_nan(a))",
        "relu_backward": "select(b, vec4f(), a <= vec4f())",
        "silu": "silu(a)",
        "swiglu": "silu(a) * b",
        "geglu": "gelu_tanh(a) * b",
        "silu_backward": "b * c * sigmoid(a) * (1.0 + a * sigmoid(-a))",
    }[FORMULA] }};
}

fn run(group: i32, tid: i32) {
    let i = 4 * (group * THREADS + tid);
    if i < p.count {
        out_store4(i, 4, formula({% for x in OPERANDS %}operand_{{ x }}(i), {% endfor %}));
    }
}
