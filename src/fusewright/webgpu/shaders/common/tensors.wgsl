// `bind("x")` declares the tensor x, if the caller passed one, with accessors that hide its dtype:
//   x_load(i)                  element i, as f32 (or as i32, for int32)
//   x_load4(i, remaining)      four elements from i on, as vec4f; all but the first `remaining` are 0
//   x_store(i, value)          only for an output that is not aligned
//   x_store4(i, remaining, v)  stores the first `remaining` of four elements
// If it is `aligned`, every i and `remaining` is a multiple of 4, and loads and stores are vectorised.

#macro declare(name, element)
#set x = tensors[name]
#if x.variable == name
@group(0) @binding({{ x.number }}) var<storage, {{ "read_write" if x.writable else "read" }}> {{ name }}: array<{{ element }}>;
#endif
#endmacro

// The two 16-bit floats in a word.
#macro unpack_halves(dtype, word)
#if dtype == "float16"
unpack2x16float({{ word }})
#else
bitcast<vec2f>(vec2u({{ word }} << 16u, {{ word }} & 0xffff0000u))
#endif
#endmacro

#macro bind(name, aligned=false)
#if name in tensors
#set dtype, data = tensors[name].dtype, tensors[name].variable
#if dtype == "int32"
{{ declare(name, "i32") }}
fn {{ name }}_load(i: i32) -> i32 { return {{ data }}[i]; }
#elif aligned
{{ _vector_accessors(name, dtype, data) }}
#else
{{ _scalar_accessors(name, dtype, data) }}
#endif
#endif
#endmacro

#macro _vector_accessors(name, dtype, data)
{{ declare(name, {"float32": "vec4f", "float16": "vec2u", "bfloat16": "vec2u"}.get(dtype, "u32")) }}
fn {{ name }}_load4(i: i32, remaining: i32) -> vec4f {
    // Out-of-bounds reads are harmless in WebGPU, and a branch would keep loads from overlapping.
    let stored = {{ data }}[u32(i) >> 2u];
#if dtype == "float32"
    let value = stored;
#elif dtype in ("uint8", "bool")
    let value = vec4f((vec4u(stored) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(255u));
#else
    let value = vec4f({{ unpack_halves(dtype, "stored.x") | trim }}, {{ unpack_halves(dtype, "stored.y") | trim }});
#endif
    return select(vec4f(), value, remaining > 0);
}
fn {{ name }}_load(i: i32) -> f32 { return {{ name }}_load4(i, 4)[i & 3]; }
#if tensors[name].writable
fn {{ name }}_store4(i: i32, remaining: i32, v: vec4f) {
    if remaining > 0 {
#if dtype == "float16"
        let clamped = select(clamp(v, vec4f(-65504.0), vec4f(65504.0)), v, is_nan(v));
        {{ data }}[u32(i) >> 2u] = vec2u(pack2x16float(clamped.xy), pack2x16float(clamped.zw));
#else
        {{ data }}[u32(i) >> 2u] = v;
#endif
    }
}
#endif
#endmacro

#macro _scalar_accessors(name, dtype, data)
{{ declare(name, "f32" if dtype == "float32" else "u32") }}
fn {{ name }}_load(i: i32) -> f32 {
#if dtype == "float32"
    return {{ data }}[i];
#elif dtype in ("uint8", "bool")
    return f32(({{ data }}[u32(i) >> 2u] >> (8u * (u32(i) & 3u))) & 255u);
#else
    let word = {{ data }}[u32(i) >> 1u];
    let pair = {{ unpack_halves(dtype, "word") | trim }};
    return select(pair.x, pair.y, (i & 1) == 1);
#endif
}
fn {{ name }}_load4(i: i32, remaining: i32) -> vec4f {
    let value = vec4f({{ name }}_load(i), {{ name }}_load(i + 1), {{ name }}_load(i + 2), {{ name }}_load(i + 3));
    return select(vec4f(), value, LANES < vec4i(remaining));
}
#if tensors[name].writable
fn {{ name }}_store(i: i32, value: f32) { {{ data }}[i] = value; }
fn {{ name }}_store4(i: i32, remaining: i32, v: vec4f) {
#for j in range(4)
    if remaining > {{ j }} { {{ data }}[i + {{ j }}] = v[{{ j }}]; }
#endfor
}
#endif
#endmacro

// A workgroup-strided loop over a row of `p.width` elements, four at a time. The body sees the column `c`, and the
// number of elements `remaining` from there. It is unrolled, so that several loads are in flight.
//
// The body also sees `value`, if an expression for that is given. A short row's values stay in registers, and a later
// pass can `reuse` them. A long row (VECS_PER_THREAD is 0) is loaded again.
#macro for_each_vec4(value=none, reuse=false)
#if VECS_PER_THREAD and value and not reuse
#for u in range(VECS_PER_THREAD)
var cached{{ u }}: vec4f;
#endfor
#endif
{{ "{ let start = 4 * tid;" if VECS_PER_THREAD else "for (var start = 4 * tid; start < p.width; start += 16 * THREADS) {" }}
#for u in range(VECS_PER_THREAD or 4)
    {
        let c = start + {{ 4 * u }} * THREADS;
        let remaining = p.width - c;
#if VECS_PER_THREAD and value
        {{ "" if reuse else "cached%d = %s;" % (u, value) }}
        let value = cached{{ u }};
#elif value
        let value = {{ value }};
#endif
        {{ caller() }}
    }
#endfor
}
#endmacro
