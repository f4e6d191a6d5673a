// Unsigned keys that order as the entries of x do. NaN is the highest, or when SAMPLING the same as -inf.
// Past the end of a row the key is 0.
#from "common/tensors.wgsl" import bind with context
{{ bind("x", ALIGNED) }}

const KEY_OF_MINUS_INFINITY = 0x007fffffu;

fn keys_of(entries: vec4f) -> vec4u {
    let given = bitcast<vec4u>(entries);
    let bits = select(given, vec4u(), given == vec4u(0x80000000u));  // -0 is 0
    let keys = select(bits | vec4u(0x80000000u), ~bits, bits >= vec4u(0x80000000u));
    return select(keys, vec4u({{ "KEY_OF_MINUS_INFINITY" if SAMPLING else "0xffc00000u" }}), is_nan(entries));
}

fn values_of(keys: vec4u) -> vec4f {
    return bitcast<vec4f>(select(~keys, keys & vec4u(0x7fffffffu), keys >= vec4u(0x80000000u)));
}

fn keys_at(line: i32, column: i32) -> vec4u {
    let left = p.width - column;
    return select(vec4u(), keys_of(x_at(line * p.width + column, left)), LANES < vec4i(left));
}

fn key_of(line: i32, column: i32) -> u32 { return keys_of(vec4f(x_one(line * p.width + column))).x; }
