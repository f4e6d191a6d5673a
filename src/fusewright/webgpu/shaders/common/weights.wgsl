// `weights("w")` declares a matrix with WIDTH columns, and `w_chunk(row, c)`, which gives chunk number c of
// a row as CHUNK / 4 vectors. Columns past the end are finite, as long as the chunk begins before it.
#from "common/tensors.wgsl" import bind, declare, halves with context

// A quantised matrix, in the layout of `ops/quantized_linear/format.py`. A chunk is one block of 32.
#macro _packed(name, L)
{{ declare(name, "vec4u") }}
fn {{ name }}_word(i: i32) -> u32 { return {{ name }}[u32(i) >> 2u][u32(i) & 3u]; }

fn {{ name }}_chunk(row: i32, c: i32) -> array<vec4f, 8> {
    let base = row * {{ L.words }};
#for i in range(2 if L.bits == 8 else 1)
    let low{{ i }} = {{ name }}[row * {{ L.words // 4 }} + c * {{ 2 if L.bits == 8 else 1 }} + {{ i }}];
#endfor
#for i in range(L.bits % 4)
    let high{{ i }} = {{ name }}_word(base + {{ L.high + i }} + c * {{ L.bits % 4 }});
#endfor
#if L.nested
    let pair = bitcast<i32>({{ name }}_word(base + {{ L.scales }} + c / 2));
    let bytes = vec2f(vec2i(extractBits(pair, u32(c % 2 * 16), 8u), extractBits(pair, u32(c % 2 * 16 + 8), 8u)));
    let factors = unpack2x16float({{ name }}_word(base + {{ L.supers }} + c / 8));
#endif
#for part in range(2 if L.group == 16 else 1)
#if L.nested
    let entry{{ part }} = {{ "factors * bytes" if L.offsets else "vec2f(factors.x * bytes[%d], 0.0)" % part }};
#elif L.offsets
    let entry{{ part }} = unpack2x16float({{ name }}_word(base + {{ L.scales + part }} + c * 32 / {{ L.group }}));
#else
    let entry{{ part }} = vec2f(unpack2x16float({{ name }}_word(base + {{ L.scales }} + c / 2))[c % 2], 0.0);
#endif
#endfor
#for i in range(8)
#if L.bits == 8
    let quad{{ i }} = low{{ i // 4 }}[{{ i % 4 }}];
#else
    var quad{{ i }} = (low0[{{ i % 4 }}] >> {{ i // 4 * 4 }}u) & 0x0f0f0f0fu;
#if L.bits > 4
#set extra = L.bits - 4
    quad{{ i }} |= ((high{{ i * extra // 8 }} >> {{ i * extra % 8 }}u) << 4u) & {{ 269488144 * (2 ** extra - 1) }}u;
#endif
#endif
#endfor
    // A code set into the last bits of 2²³ converts in one subtraction, and converting is slow.
    return array(
#for i in range(8)
#set entry = "entry%d" % (i // 4 if L.group == 16 else 0)
        (bitcast<vec4f>(((vec4u(quad{{ i }}) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(255u)) | vec4u(0x4b000000u))
            - {{ 8388608 + L.zero }}.0) * {{ entry }}.x{{ " + %s.y" % entry if L.offsets }},
#endfor
    );
}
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
#endmacro
