// `weights("w")` declares a matrix with WIDTH columns, and `w_chunk(row, c)`, which gives chunk number c of
// a row as CHUNK / 4 vectors. Columns past the end are 0, as long as the chunk begins before it.
#from "common/tensors.wgsl" import bind, declare, halves with context

#macro weights(name)
#set dtype = tensors[name].dtype
#if dtype != "float32" and WIDTH % CHUNK == 0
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
