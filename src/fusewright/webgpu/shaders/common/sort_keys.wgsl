// Order-preserving u32 keys for the floats in x. NaN is the largest. Past the end of a row the key is 0.
#from "common/tensors.wgsl" import bind with context
{{ bind("x", ALIGNED) }}

const KEY_OF_MINUS_INFINITY = 0x007fffffu;
const KEY_OF_INFINITY = 0xff800000u;

fn to_keys(values: vec4f) -> vec4u {
    let raw = bitcast<vec4u>(values);
    let bits = select(raw, vec4u(), raw == vec4u(0x80000000u));  // -0 equals 0
    let keys = select(bits | vec4u(0x80000000u), ~bits, bits >= vec4u(0x80000000u));
    return select(keys, vec4u(0xffc00000u), is_nan(values));
}

fn from_keys(keys: vec4u) -> vec4f {
    return bitcast<vec4f>(select(~keys, keys & vec4u(0x7fffffffu), keys >= vec4u(0x80000000u)));
}

fn load_keys(row: i32, column: i32) -> vec4u {
    let remaining = p.width - column;
    return select(vec4u(), to_keys(x_load4(row * p.width + column, remaining)), LANES < vec4i(remaining));
}

fn load_key(row: i32, column: i32) -> u32 { return to_keys(vec4f(x_load(row * p.width + column))).x; }
