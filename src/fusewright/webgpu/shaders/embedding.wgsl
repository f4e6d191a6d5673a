// out[token] = w[ids[token]] · scale, for the ids that lie in this part of the matrix. A thread copies one chunk.
// Without ids, it copies a run of rows.
#from "common/tensors.wgsl" import bind with context
#from "common/weights.wgsl" import weights with context
{{ weights("w") }}
{{ bind("ids") }}
{{ bind("out", WIDTH % 4 == 0) }}

const CHUNKS = {{ (WIDTH + CHUNK - 1) // CHUNK }};

fn run(group: i32, tid: i32) {
    w_prepare();
    let token = (group * THREADS + tid) / CHUNKS;
    let c = (group * THREADS + tid) % CHUNKS;
    let id = {{ "ids_load(token)" if "ids" in tensors else "p.first_row + token" }};
    let valid = id >= 0 && id < p.rows;
    if token >= p.num_tokens || (valid && (id < p.part_start || id >= p.part_end)) {
        return;
    }
    let chunk = w_chunk(select(0, id - p.part_start, valid), c);
#for i in range(0, CHUNK, 4)
    out_store4(token * {{ WIDTH }} + c * {{ CHUNK }} + {{ i }}, {{ WIDTH - i }} - c * {{ CHUNK }}, select(vec4f(nan()), w_quad{{ i // 4 }}(chunk) * p.scale, valid));
#endfor
}
