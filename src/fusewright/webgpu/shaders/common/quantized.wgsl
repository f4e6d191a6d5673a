// The functions of `weights.wgsl` for a matrix in the layout of `ops/quantized_linear/format.py`. A chunk is one
// block of 32 weights.
#from "common/tensors.wgsl" import declare with context

// Number n of the scales and offsets that start in the lowest bits of `entries`.
#macro _entry_number(layout, n)
#set bits = layout.nested or SCALE_BITS[layout.scale_type]
#set word, shift = "entries[%d]" % (n * bits // 32), n * bits % 32
#if layout.nested
f32(extractBits(bitcast<{{ "i32" if bits == 8 else "u32" }}>({{ word }}), {{ shift }}u, {{ bits }}u))
#elif layout.scale_type == "float16"
unpack2x16float({{ word }})[{{ shift // 16 }}]
#elif layout.scale_type == "e8m0"
bitcast<f32>(max(extractBits({{ word }}, {{ shift }}u, 8u) << 23u, 1u << 22u))
#else
bitcast<f32>(({{ word }} >> {{ shift }}u) << {{ 32 - bits }}u)
#endif
#endmacro

#macro _load_chunk(name, layout)
#set groups, high_bits = 2 if layout.group == 16 else 1, layout.bits - layout.low_bits
#set entry_size = 2 if layout.offsets or layout.zero_points else 1
// The words as they are stored: nothing waits for a load until the chunk is used.
struct {{ name }}_Chunk {
    low0: vec4u,
    low1: vec4u,
    high: vec2u,
    entries: vec4u,
    entry_shift: u32,  // the bit of the first word at which the block's entries start
    super_scales: u32,
}

fn {{ name }}_word(start: u32, i: u32) -> u32 { return {{ name }}[start + (i >> 2u)][i & 3u]; }

fn {{ name }}_chunk(row: i32, index: i32) -> {{ name }}_Chunk {
    var chunk: {{ name }}_Chunk;
    let c = u32(index);
    let start = u32(row) * {{ layout.words // 4 }}u;
#for i in range(layout.low_bits // 4)
    chunk.low{{ i }} = {{ name }}[start + c * {{ layout.low_bits // 4 }}u + {{ i }}u];
#else
    chunk.low0 = vec4u({{ name }}_word(start, 2u * c), {{ name }}_word(start, 2u * c + 1u), 0u, 0u);
#endfor
#for i in range(high_bits)
    chunk.high[{{ i }}] = {{ name }}_word(start, {{ layout.high + i }}u + c * {{ high_bits }}u);
#endfor
    let byte = c / {{ layout.group * groups // 32 }}u * {{ layout.entry_bytes * groups }}u;
#for i in range((layout.entry_bytes * groups + 3) // 4)
    chunk.entries[{{ i }}] = {{ name }}_word(start, {{ layout.scales + i }}u + byte / 4u);
#endfor
    chunk.entry_shift = {{ "byte % 4u * 8u" if layout.entry_bytes * groups % 4 else "0u" }};
#if layout.nested
    chunk.super_scales = {{ name }}_word(start, {{ layout.supers }}u + c / 8u);
#endif
    return chunk;
}

// The scale and offset of each half of the block. They differ only with groups of 16.
#for half in range(2)
#set first = entry_size * (half % groups)
fn {{ name }}_scale_offset{{ half }}(chunk: {{ name }}_Chunk) -> vec2f {
    let entries = chunk.entries >> vec4u(chunk.entry_shift);
    let entry = vec2f({{ _entry_number(layout, first) | trim }}, {{ _entry_number(layout, first + 1) | trim if entry_size == 2 else "0.0" }})
        {{- " * unpack2x16float(chunk.super_scales)" if layout.nested }};
    return {{ "vec2f(entry.x, -entry.x * entry.y)" if layout.zero_points else "entry" }};
}
#endfor
#endmacro

// value(code) − zero, for the four codes from bit `shift` of each byte of `word`.
#macro _code_values(name, layout, shift)
#if layout.code_type == "int"
    // Int-to-float conversion is slow. Instead each code is ORed, unshifted, into the mantissa of a float in which its
    // lowest bit is worth 1, and that magic number is subtracted.
    const SHIFTS = vec4u(0u, 8u, 0u, 8u) + {{ shift }}u;
    const MAGIC = vec4f(vec4u(1u) << (23u - SHIFTS));
    let codes = vec4u(word, word, vec2u(word >> 16u)) & (vec4u({{ 2 ** layout.bits - 1 }}u) << SHIFTS);
    // Adding a zero that the compiler can't see keeps the exponents in registers, so that it can fuse the AND and OR.
    let exponents = ((150u - SHIFTS) << vec4u(23u)) + (p.nan >> 31u);
    return bitcast<vec4f>(codes | exponents) - (MAGIC + {{ layout.zero }}.0);
#elif layout.code_type == "e4m3"
    // With one more bit of exponent it is a float16, whose bias is 8 more.
    let pairs = vec2u(word << 8u, word);
    let halves = (pairs & vec2u(0x80008000u)) | ((pairs >> vec2u(1u)) & vec2u(0x3f803f80u));
    return vec4f(unpack2x16float(halves.x), unpack2x16float(halves.y)).xzyw * 256.0;
#else
    let codes = (vec4u(word) >> (vec4u(0u, 8u, 16u, 24u) + {{ shift }}u)) & vec4u({{ 2 ** layout.bits - 1 }}u);
    return vec4f({{ name }}_levels[codes.x], {{ name }}_levels[codes.y], {{ name }}_levels[codes.z], {{ name }}_levels[codes.w]);
#endif
#endmacro

#macro quantized_weights(name, layout)
#set low_bits, high_bits = layout.low_bits, layout.bits - layout.low_bits
{{ declare(name, "vec4u") }}
{{ _load_chunk(name, layout) }}
#if layout.code_type in CODEBOOKS
#set levels, step = CODEBOOKS[layout.code_type]
// In workgroup memory, where threads can read different levels at once.
var<workgroup> {{ name }}_levels: array<f32, {{ levels | length }}>;
fn {{ name }}_prepare() {
    const LEVELS = array({{ levels | join(", ") }});
    if thread < {{ levels | length }} {
        {{ name }}_levels[thread] = f32(LEVELS[thread]) * {{ step }};
    }
    workgroupBarrier();
}
#else
fn {{ name }}_prepare() {}
#endif

#for i in range(8)
#set low, shift = "chunk.low%d[%d]" % (i % low_bits // 4, i % low_bits % 4), i // low_bits * low_bits
fn {{ name }}_codes{{ i }}(chunk: {{ name }}_Chunk) -> vec4f {
#if high_bits
    const LOW = {{ 2 ** low_bits - 1 }}u * 0x01010101u;
    let high = (chunk.high[{{ i * high_bits // 8 }}] >> {{ i * high_bits % 8 }}u) << {{ low_bits }}u;
    let word = (({{ low }} >> {{ shift }}u) & LOW) | (high & ~LOW);
#else
    let word = {{ low }};
#endif
{{ _code_values(name, layout, 0 if high_bits else shift) }}
}
fn {{ name }}_quad{{ i }}(chunk: {{ name }}_Chunk) -> vec4f {
    let scale_offset = {{ name }}_scale_offset{{ i // 4 }}(chunk);
    return {{ name }}_codes{{ i }}(chunk) * scale_offset.x{{ " + scale_offset.y" if layout.offsets or layout.zero_points }};
}
#endfor

// The block's dot product with x, with one multiplication by each scale. `x_sums` has the sums of x's two halves.
fn {{ name }}_dot(chunk: {{ name }}_Chunk, x: array<vec4f, 8>, x_sums: vec2f) -> f32 {
    var halves = vec2f();
#for i in range(8)
    halves[{{ i // 4 }}] = dot_add({{ name }}_codes{{ i }}(chunk), x[{{ i }}], halves[{{ i // 4 }}]);
#endfor
    let scales_offsets = transpose(mat2x2f({{ name }}_scale_offset0(chunk), {{ name }}_scale_offset1(chunk)));
    return dot(halves, scales_offsets[0]){{ " + dot(x_sums, scales_offsets[1])" if layout.offsets or layout.zero_points }};
}
#endmacro
