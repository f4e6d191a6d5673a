// `bind("x")` declares the tensor x, if the caller gave one, and functions that hide its dtype:
//   x_one(i)            element i, as f32 (or i32, if that is what it holds)
//   x_at(i, left)       four elements from i on, as vec4f; all but the first `left` are 0
//   x_set(i, value)     for an output that is not aligned
//   x_put(i, left, v)   writes the first `left` of four elements
// If it is `aligned`, every i and `left` is a multiple of 4, and four elements move as one vector.

#macro declare(name, element)
#set x = tensors[name]
#if x.variable == name
@group(0) @binding({{ x.number }}) var<storage, {{ "read_write" if x.written else "read" }}> {{ name }}: array<{{ element }}>;
#endif
#endmacro

// The two 16-bit floats in a word.
#macro halves(dtype, word)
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
fn {{ name }}_one(i: i32) -> i32 { return {{ data }}[i]; }
#elif aligned
{{ _vectors(name, dtype, data) }}
#else
{{ _scalars(name, dtype, data) }}
#endif
#endif
#endmacro

#macro _vectors(name, dtype, data)
{{ declare(name, {"float32": "vec4f", "float16": "vec2u", "bfloat16": "vec2u"}.get(dtype, "u32")) }}
fn {{ name }}_at(i: i32, left: i32) -> vec4f {
    // Reading out of bounds is harmless in WebGPU, and a branch would keep loads from overlapping.
    let stored = {{ data }}[u32(i) >> 2u];
#if dtype == "float32"
    let value = stored;
#elif dtype in ("uint8", "bool")
    let value = vec4f((vec4u(stored) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(255u));
#else
    let value = vec4f({{ halves(dtype, "stored.x") | trim }}, {{ halves(dtype, "stored.y") | trim }});
#endif
    return select(vec4f(), value, left > 0);
}
fn {{ name }}_one(i: i32) -> f32 { return {{ name }}_at(i, 4)[i & 3]; }
#if tensors[name].written
fn {{ name }}_put(i: i32, left: i32, v: vec4f) {
    if left > 0 {
#if dtype == "float16"
        let bounded = clamp(v, vec4f(-65504.0), vec4f(65504.0));
        {{ data }}[u32(i) >> 2u] = vec2u(pack2x16float(bounded.xy), pack2x16float(bounded.zw));
#else
        {{ data }}[u32(i) >> 2u] = v;
#endif
    }
}
#endif
#endmacro

#macro _scalars(name, dtype, data)
{{ declare(name, "f32" if dtype == "float32" else "u32") }}
fn {{ name }}_one(i: i32) -> f32 {
#if dtype == "float32"
    return {{ data }}[i];
#elif dtype in ("uint8", "bool")
    return f32(({{ data }}[u32(i) >> 2u] >> (8u * (u32(i) & 3u))) & 255u);
#else
    let word = {{ data }}[u32(i) >> 1u];
    let pair = {{ halves(dtype, "word") | trim }};
    return select(pair.x, pair.y, (i & 1) == 1);
#endif
}
fn {{ name }}_at(i: i32, left: i32) -> vec4f {
    let value = vec4f({{ name }}_one(i), {{ name }}_one(i + 1), {{ name }}_one(i + 2), {{ name }}_one(i + 3));
    return select(vec4f(), value, LANES < vec4i(left));
}
#if tensors[name].written
fn {{ name }}_set(i: i32, value: f32) { {{ data }}[i] = value; }
fn {{ name }}_put(i: i32, left: i32, v: vec4f) {
#for j in range(4)
    if left > {{ j }} { {{ data }}[i + {{ j }}] = v[{{ j }}]; }
#endfor
}
#endif
#endmacro

// The threads of a workgroup share out a row of `p.width` elements, four at a time. The body sees the column `c`,
// and how many elements are `left`. It is unrolled, so that several loads are under way.
//
// It also sees `value`, if an expression for that is given. A row of at most PIECES vectors a thread stays in
// registers, for a pass that needs the same value `again`. A longer one (PIECES is 0) is read again.
#macro along_row(value=none, again=false)
#if PIECES and value and not again
#for u in range(PIECES)
var held{{ u }}: vec4f;
#endfor
#endif
{{ "{ let start = 4 * t;" if PIECES else "for (var start = 4 * t; start < p.width; start += 16 * THREADS) {" }}
#for u in range(PIECES or 4)
    {
        let c = start + {{ 4 * u }} * THREADS;
        let left = p.width - c;
#if PIECES and value
        {{ "" if again else "held%d = %s;" % (u, value) }}
        let value = held{{ u }};
#elif value
        let value = {{ value }};
#endif
        {{ caller() }}
    }
#endfor
}
#endmacro
