// `weights("w")` declares a weight matrix with WIDTH columns. `w_chunk(row, c)` loads chunk c of a row, and
// `w_quad0(chunk)`, `w_quad1(chunk)` and so on dequantise its CHUNK / 4 vectors. Columns past the end of the row
// are finite, as long as the chunk starts inside it.
#from "common/tensors.wgsl" import bind, declare, unpack_halves with context

// A quantised matrix, in the layout of `ops/quantized_linear/format.py`. A chunk is one block of 32.
#macro _quantized_weights(name, layout)
{{ declare(name, "vec4u") }}
fn {{ name }}_word(i: i32) -> u32 { return {{ name }}[u32(i) >> 2u][u32(i) & 3u]; }

// Kept packed, so that a thread can hold many in registers.
struct {{ name }}_Chunk {
    low0: vec4u,
    low1: vec4u,
    high: vec2u,
    scale_offset0: vec2f,
    scale_offset1: vec2f,  // used only with groups of 16
}

fn {{ name }}_chunk(row: i32, c: i32) -> {{ name }}_Chunk {
    var chunk: {{ name }}_Chunk;
    let base = row * {{ layout.words }};
#for i in range(2 if layout.bits == 8 else 1)
    chunk.low{{ i }} = {{ name }}[row * {{ layout.words // 4 }} + c * {{ 2 if layout.bits == 8 else 1 }} + {{ i }}];
#endfor
#for i in range(layout.bits % 4)
    chunk.high[{{ i }}] = {{ name }}_word(base + {{ layout.high + i }} + c * {{ layout.bits % 4 }});
#endfor
#if layout.nested
    let pair = bitcast<i32>({{ name }}_word(base + {{ layout.scales }} + c / 2));
    let bytes = vec2f(vec2i(extractBits(pair, u32(c % 2 * 16), 8u), extractBits(pair, u32(c % 2 * 16 + 8), 8u)));
    let super_scales = unpack2x16float({{ name }}_word(base + {{ layout.supers }} + c / 8));
#endif
#for part in range(2 if layout.group == 16 else 1)
#if layout.nested
    chunk.scale_offset{{ part }} = {{ "super_scales * bytes" if layout.offsets else "vec2f(super_scales.x * bytes[%d], 0.0)" % part }};
#elif layout.offsets
    chunk.scale_offset{{ part }} = unpack2x16float({{ name }}_word(base + {{ layout.scales + part }} + c * 32 / {{ layout.group }}));
#else
    chunk.scale_offset{{ part }} = vec2f(unpack2x16float({{ name }}_word(base + {{ layout.scales }} + c / 2))[c % 2], 0.0);
#endif
#endfor
    return chunk;
}

#for i in range(8)
#set high_bits = layout.bits % 4
#set shift = i // 4 * 4 if layout.bits == 4 else 0
#set scale_offset = "chunk.scale_offset%d" % (i // 4 if layout.group == 16 else 0)
fn {{ name }}_quad{{ i }}(chunk: {{ name }}_Chunk) -> vec4f {
#if high_bits
    let high = (chunk.high[{{ i * high_bits // 8 }}] >> {{ i * high_bits % 8 }}u) << 4u;
    let word = ((chunk.low0[{{ i % 4 }}] >> {{ i // 4 * 4 }}u) & 0x0f0f0f0fu) | (high & 0xf0f0f0f0u);
#else
    let word = chunk.low{{ i // 4 if layout.bits == 8 else 0 }}[{{ i % 4 }}];
#endif
    // Int-to-float conversion is slow. Instead each code is ORed, unshifted, into the mantissa of a float in which its
    // lowest bit is worth 1, and that magic number is subtracted.
    const SHIFTS = vec4u(0u, 8u, 0u, 8u) + {{ shift }}u;
    const MAGIC = vec4f(vec4u(1u) << (23u - SHIFTS));
    let codes = vec4u(word, word, vec2u(word >> 16u)) & (vec4u({{ 2 ** layout.bits - 1 }}u) << SHIFTS);
    let values = bitcast<vec4f>(codes | ((150u - SHIFTS) << vec4u(23u))) - (MAGIC + {{ layout.zero }}.0);
    return values * {{ scale_offset }}.x{{ " + %s.y" % scale_offset if layout.offsets }};
}
#endfor
#endmacro

#macro weights(name)
#set dtype = tensors[name].dtype
#if dtype is not string
{{ _quantized_weights(name, dtype) }}
#elif dtype != "float32" and WIDTH % CHUNK == 0
{{ declare(name, "vec4u") }}
fn {{ name }}_chunk(row: i32, c: i32) -> array<vec4f, {{ CHUNK // 4 }}> {
#for i in range(CHUNK // 8)
    let words{{ i }} = {{ name }}[row * {{ WIDTH // 8 }} + c * {{ CHUNK // 8 }} + {{ i }}];
#endfor
    return array(
#for i in range(CHUNK // 8)
#for first, second in ("xy", "zw")
        vec4f({{ unpack_halves(dtype, "words%d.%s" % (i, first)) | trim }}, {{ unpack_halves(dtype, "words%d.%s" % (i, second)) | trim }}),
#endfor
#endfor
    );
}
#else
{{ bind(name, WIDTH % 4 == 0) }}
fn {{ name }}_chunk(row: i32, c: i32) -> array<vec4f, {{ CHUNK // 4 }}> {
    return array(
#for i in range(0, CHUNK, 4)
        {{ name }}_load4(row * {{ WIDTH }} + c * {{ CHUNK }} + {{ i }}, {{ WIDTH - i }} - c * {{ CHUNK }}),
#endfor
    );
}
#endif
#for i in range(CHUNK // 4 if dtype is string else 0)
fn {{ name }}_quad{{ i }}(chunk: array<vec4f, {{ CHUNK // 4 }}>) -> vec4f { return chunk[{{ i }}]; }
#endfor
#endmacro
