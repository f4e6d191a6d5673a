// `weights("w")` declares a weight matrix with WIDTH columns. `w_chunk(row, c)` loads chunk c of a row, and
// `w_quad0(chunk)`, `w_quad1(chunk)` and so on dequantise its CHUNK / 4 vectors. Columns past the end of the row
// are finite, as long as the chunk starts inside it. All threads must first call `w_prepare()` together.
#from "common/tensors.wgsl" import bind, declare, unpack_halves with context
#from "common/quantized.wgsl" import quantized_weights with context

#macro weights(name)
#set dtype = tensors[name].dtype
#if dtype is not string
{{ quantized_weights(name, dtype) }}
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
#if dtype is string
fn {{ name }}_prepare() {}
#for i in range(CHUNK // 4)
fn {{ name }}_quad{{ i }}(chunk: array<vec4f, {{ CHUNK // 4 }}>) -> vec4f { return chunk[{{ i }}]; }
#endfor
#endif
#endmacro
