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

fn sigmoid_slope(x: vec4f) -> vec4f { return sigmoid(x) * sigmoid(-x); }

fn gelu_tanh_slope(x: vec4f) -> vec4f {
    let inner = x * (GELU_TANH.x + GELU_TANH.y * x * x);
    return sigmoid(inner) + x * sigmoid_slope(inner) * (GELU_TANH.x + 3.0 * GELU_TANH.y * x * x);
}

// Division by infinity is left undefined in WGSL, and `min` drops a NaN.
fn clip_factor(norm: vec4f, max_norm: vec4f) -> vec4f {
    let of_finite = select(vec4f(1.0), max_norm / (norm + 1e-6), max_norm < norm + 1e-6);
    return select(select(vec4f(), vec4f(1.0), is_nan(norm) | !is_finite(max_norm)), of_finite, is_finite(norm));
}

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
        "clip_factor": "clip_factor(a, b)",
        "mul_or_zero": "select(vec4f(), a * b, is_finite(c))",
        "relu": "select(max(a, vec4f()), a, is_nan(a))",
        "relu_backward": "select(b, vec4f(), a <= vec4f())",
        "silu": "silu(a)",
        "tanh": "safe_tanh(a)",
        "tanh_backward": "b * 4.0 * sigmoid_slope(2.0 * a)",
        "gelu": "gelu(a)",
        "gelu_backward": "b * (normal_cdf(a) + a * 0.39894228 * safe_exp(-0.5 * a * a))",
        "gelu_tanh": "gelu_tanh(a)",
        "gelu_tanh_backward": "b * gelu_tanh_slope(a)",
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
