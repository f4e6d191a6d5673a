// out[token] = w[ids[token]], for those ids that lie in this part of the matrix. A thread moves one chunk.
// Without ids it writes out a run of rows.
#from "common/tensors.wgsl" import bind with context
#from "common/weights.wgsl" import weights with context
{{ weights("w") }}
{{ bind("ids") }}
{{ bind("out", WIDTH % 4 == 0) }}

const CHUNKS = {{ (WIDTH + CHUNK - 1) // CHUNK }};

fn run(group: i32, t: i32) {
    let token = (group * THREADS + t) / CHUNKS;
    let c = (group * THREADS + t) % CHUNKS;
    let id = {{ "ids_one(token)" if "ids" in tensors else "p.skipped + token" }};
    let valid = id >= 0 && id < p.rows;
    if token >= p.tokens || (valid && (id < p.from_row || id >= p.to_row)) {
        return;
    }
    let chunk = w_chunk(select(0, id - p.from_row, valid), c);
#for i in range(0, CHUNK, 4)
    out_put(token * {{ WIDTH }} + c * {{ CHUNK }} + {{ i }}, {{ WIDTH - i }} - c * {{ CHUNK }}, select(vec4f(nan()), w_quad{{ i // 4 }}(chunk), valid));
#endfor
}
