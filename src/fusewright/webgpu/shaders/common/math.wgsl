// Math functions that stay finite and accurate on every vendor's GPU. Metal's built-in tanh(45) is NaN.

// exp(x) for x ≤ 0, including -inf.
fn safe_exp(x: vec4f) -> vec4f { return select(exp(x), vec4f(), x < vec4f(-87.0)); }

fn sigmoid(x: vec4f) -> vec4f {
    let e = safe_exp(-abs(x));
    return select(vec4f(1.0), e, x < vec4f()) / (1.0 + e);
}

fn silu(x: vec4f) -> vec4f { return x * sigmoid(x); }

fn safe_tanh(x: vec4f) -> vec4f {
    let e = safe_exp(-2.0 * abs(x));
    let large = select(1.0 - e, e - 1.0, x < vec4f()) / (1.0 + e);  // cancels near 0
    let s = x * x;
    let series = x + x * s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0))));
    return select(large, series, s < vec4f(0.09));
}

// erfc is Abramowitz and Stegun's formula 7.1.26, whose error is at most 1.5e-7.
fn normal_cdf(x: vec4f) -> vec4f {
    let r = 1.0 / (1.0 + 0.3275911 * 0.70710678 * abs(x));
    let poly = r * (0.254829592 + r * (-0.284496736 + r * (1.421413741 + r * (-1.453152027 + r * 1.061405429))));
    let tail = 0.5 * poly * safe_exp(-0.5 * x * x);
    return select(1.0 - tail, tail, x < vec4f());
}

fn gelu(x: vec4f) -> vec4f { return x * normal_cdf(x); }

const GELU_TANH = vec2f(1.5957691216, 0.0713548163);  // the coefficients of x and x³ in the sigmoid
fn gelu_tanh(x: vec4f) -> vec4f { return x * sigmoid(x * (GELU_TANH.x + GELU_TANH.y * x * x)); }

// MurmurHash3's finaliser, for dropout and sampling, as in `ops/common/hashing/reference.py`.
fn fmix32(input: vec4u) -> vec4u {
    var bits = (input ^ (input >> vec4u(16u))) * 0x85ebca6bu;
    bits = (bits ^ (bits >> vec4u(13u))) * 0xc2b2ae35u;
    return bits ^ (bits >> vec4u(16u));
}
