// `weights("w")` declares a matrix with WIDTH columns. `w_chunk(row, c)` loads chunk number c of a row, and
// `w_quad0(chunk)` and so on give its CHUNK / 4 vectors. Columns past the end are finite, as long as the chunk
// begins before it.
#from "common/tensors.wgsl" import bind, declare, halves with context

// A quantised matrix, in the layout of `ops/quantized_linear/format.py`. A chunk is one block of 32.
#macro _packed(name, L)
{{ declare(name, "vec4u") }}
fn {{ name }}_word(i: i32) -> u32 { return {{ name }}[u32(i) >> 2u][u32(i) & 3u]; }

// Still packed, so that a thread can hold many.
struct {{ name }}_Chunk {
    low0: vec4u,
    low1: vec4u,
    high: vec2u,
    entry0: vec2f,  // scale and offset
    entry1: vec2f,
}

fn {{ name }}_chunk(row: i32, c: i32) -> {{ name }}_Chunk {
    var chunk: {{ name }}_Chunk;
    let base = row * {{ L.words }};
#for i in range(2 if L.bits == 8 else 1)
    chunk.low{{ i }} = {{ name }}[row * {{ L.words // 4 }} + c * {{ 2 if L.bits == 8 else 1 }} + {{ i }}];
#endfor
#for i in range(L.bits % 4)
    chunk.high[{{ i }}] = {{ name }}_word(base + {{ L.high + i }} + c * {{ L.bits % 4 }});
#endfor
#if L.nested
    let pair = bitcast<i32>({{ name }}_word(base + {{ L.scales }} + c / 2));
    let bytes = vec2f(vec2i(extractBits(pair, u32(c % 2 * 16), 8u), extractBits(pair, u32(c % 2 * 16 + 8), 8u)));
    let factors = unpack2x16float({{ name }}_word(base + {{ L.supers }} + c / 8));
#endif
#for part in range(2 if L.group == 16 else 1)
#if L.nested
    chunk.entry{{ part }} = {{ "factors * bytes" if L.offsets else "vec2f(factors.x * bytes[%d], 0.0)" % part }};
#elif L.offsets
    chunk.entry{{ part }} = unpack2x16float({{ name }}_word(base + {{ L.scales + part }} + c * 32 / {{ L.group }}));
#else
    chunk.entry{{ part }} = vec2f(unpack2x16float({{ name }}_word(base + {{ L.scales }} + c / 2))[c % 2], 0.0);
#endif
#endfor
    return chunk;
}

#for i in range(8)
#set extra = L.bits % 4
#set place = i // 4 * 4 if L.bits == 4 else 0
#set entry = "chunk.entry%d" % (i // 4 if L.group == 16 else 0)
fn {{ name }}_quad{{ i }}(chunk: {{ name }}_Chunk) -> vec4f {
#if extra
    let high = (chunk.high[{{ i * extra // 8 }}] >> {{ i * extra % 8 }}u) << 4u;
    let word = ((chunk.low0[{{ i % 4 }}] >> {{ i // 4 * 4 }}u) & 0x0f0f0f0fu) | (high & 0xf0f0f0f0u);
#else
    let word = chunk.low{{ i // 4 if L.bits == 8 else 0 }}[{{ i % 4 }}];
#endif
    // Converting is slow. A code left in place, in a float whose lowest code bit is worth 1, takes a subtraction.
    const PLACES = vec4u(0u, 8u, 0u, 8u) + {{ place }}u;
    const BASES = vec4f(vec4u(1u) << (23u - PLACES));
    let codes = vec4u(word, word, vec2u(word >> 16u)) & (vec4u({{ 2 ** L.bits - 1 }}u) << PLACES);
    let values = bitcast<vec4f>(codes | ((150u - PLACES) << vec4u(23u))) - (BASES + {{ L.zero }}.0);
    return values * {{ entry }}.x{{ " + %s.y" % entry if L.offsets }};
}
#endfor
#endmacro

#macro weights(name)
#set dtype = tensors[name].dtype
#if dtype is not string
{{ _packed(name, dtype) }}
#elif dtype != "float32" and WIDTH % CHUNK == 0
{{ declare(name, "vec4u") }}
fn {{ name }}_chunk(row: i32, c: i32) -> array<vec4f, {{ CHUNK // 4 }}> {
#for i in range(CHUNK // 8)
    let words{{ i }} = {{ name }}[row * {{ WIDTH // 8 }} + c * {{ CHUNK // 8 }} + {{ i }}];
#endfor
    return array(
#for i in range(CHUNK // 8)
#for first, second in ("xy", "zw")
        vec4f({{ halves(dtype, "words%d.%s" % (i, first)) | trim }}, {{ halves(dtype, "words%d.%s" % (i, second)) | trim }}),
#endfor
#endfor
    );
}
#else
{{ bind(name, WIDTH % 4 == 0) }}
fn {{ name }}_chunk(row: i32, c: i32) -> array<vec4f, {{ CHUNK // 4 }}> {
    return array(
#for i in range(0, CHUNK, 4)
        {{ name }}_at(row * {{ WIDTH }} + c * {{ CHUNK }} + {{ i }}, {{ WIDTH - i }} - c * {{ CHUNK }}),
#endfor
    );
}
#endif
#for i in range(CHUNK // 4 if dtype is string else 0)
fn {{ name }}_quad{{ i }}(chunk: array<vec4f, {{ CHUNK // 4 }}>) -> vec4f { return chunk[{{ i }}]; }
#endfor
#endmacro
