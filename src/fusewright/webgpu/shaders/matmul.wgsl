// out = activation(a · b + bias), one TILE × TILE block for each workgroup.
//
// Slices DEPTH deep pass through workgroup memory, stored depth first. Each thread keeps SIDE × SIDE blocks of
// 4 × 4 results in registers, and fetches the next slice while it multiplies the present one.
#from "common/tensors.wgsl" import bind with context
#include "common/functions.wgsl"
#set ACROSS = TILE // 4 // SIDE
#set BLOCKS = TILE * DEPTH // 16
#set DEPTHS = [UNROLL, DEPTH] | min
{{ bind("a", ALIGNED[0]) }}
{{ bind("b", ALIGNED[1]) }}
{{ bind("bias") }}
{{ bind("out", ALIGNED_OUT) }}

const TILE = {{ TILE }};
const DEPTH = {{ DEPTH }};
const ACROSS = {{ ACROSS }};  // threads along either side

// [depth][side][thread]. Nested, so that constant indices need no bounds check.
alias Slices = array<array<array<vec4f, ACROSS>, {{ SIDE }}>, DEPTH>;

#for x in "ab"
#set along_k = ALONG_K[loop.index0]
var<workgroup> slices_{{ x }}: Slices;

// A thread fetches 4 × 4 elements. This is which: the quad of rows of a or columns of b, and the first depth.
// Neighbours in memory go to neighbouring threads, without bank conflicts.
fn share_{{ x }}() -> vec2i {
    let i = thread % {{ BLOCKS }};
#if along_k
    return vec2i(i / (2 * DEPTH) * 8 + i % 8, i / 8 % (DEPTH / 4) * 4);
#else
    return vec2i(i % (TILE / 4), i / (TILE / 4) * 4);
#endif
}

// Nothing here may use the values, or the thread would wait for them.
fn fetch_{{ x }}(batch: i32, corner: i32, k: i32) -> mat4x4f {
    let own = vec2i(corner + 4 * share_{{ x }}().x, k + share_{{ x }}().y).{{ "xy" if along_k else "yx" }};
    let first = p.{{ x }}_start + batch * p.{{ x }}_batch + own.x * p.{{ x }}_stride + own.y;
    return mat4x4f({% for j in range(4) %}{{ x }}_at(first + {{ j }} * p.{{ x }}_stride, 4), {% endfor %});
}

// Depths past the end become 0. Rows and columns past it give results that are not stored.
fn stage_{{ x }}(fetched: mat4x4f, k: i32) {
    let own = share_{{ x }}();
    let by_depth = {{ "transpose(fetched)" if along_k else "fetched" }};
#for j in range(4)
    slices_{{ x }}[own.y + {{ j }}][own.x / ACROSS][own.x % ACROSS] =
        {{ "select(vec4f(), by_depth[%d], k + own.y + %d < p.k)" % (j, j) if RAGGED else "by_depth[%d]" % j }};
#endfor
}
#endfor

#macro fetch(k)
#if BLOCKS == THREADS
        fetched = fetch_a(batch, top, {{ k }});
        fetched_b = fetch_b(batch, side, {{ k }});
#else
        if t < {{ BLOCKS }} {
            fetched = fetch_a(batch, top, {{ k }});
        } else if t < {{ 2 * BLOCKS }} {
            fetched = fetch_b(batch, side, {{ k }});
        }
#endif
#endmacro

fn run(group: i32, t: i32) {
    // Eight rows of tiles advance together, to share b in the cache.
    let tiles = vec2i(ceil_div(p.m, TILE), ceil_div(p.n, TILE));
    let batch = group / (tiles.x * tiles.y);
    let within = group % (tiles.x * tiles.y);
    let band = within / (8 * tiles.y) * 8;
    let height = min(tiles.x - band, 8);
    let top = (band + within % (8 * tiles.y) % height) * TILE;
    let side = within % (8 * tiles.y) / height * TILE;
    // A warp covers 4 × 8 threads' blocks, so that its reads of a slice are mostly broadcasts.
    let y = t / (4 * ACROSS) * 4 + t % 32 / 8;
    let x = t / 32 % (ACROSS / 8) * 8 + t % 8;

#for i in range(4 * SIDE)
#for j in range(SIDE)
    var total{{ i }}{{ j }} = vec4f();
#endfor
#endfor
    var fetched: mat4x4f;
    var fetched_b: mat4x4f;
{{ fetch("0") }}
    for (var k = 0; k < p.k; k += DEPTH) {
        workgroupBarrier();
#if BLOCKS == THREADS
        stage_a(fetched, k);
        stage_b(fetched_b, k);
#else
        if t < {{ BLOCKS }} {
            stage_a(fetched, k);
        } else if t < {{ 2 * BLOCKS }} {
            stage_b(fetched, k);
        }
#endif
        workgroupBarrier();
{{ fetch("k + DEPTH") }}
        {{ "for (var first = 0; first < DEPTH; first += %d) {" % DEPTHS if DEPTHS < DEPTH else "{ const first = 0;" }}
#for depth in range(DEPTHS)
            {
#for s in range(SIDE)
                let left{{ s }} = slices_a[first + {{ depth }}][{{ s }}][y];
                let right{{ s }} = slices_b[first + {{ depth }}][{{ s }}][x];
#endfor
#for i in range(4 * SIDE)
#for j in range(SIDE)
                total{{ i }}{{ j }} = fma(vec4f(left{{ i // 4 }}[{{ i % 4 }}]), right{{ j }}, total{{ i }}{{ j }});
#endfor
#endfor
            }
#endfor
        }
    }

#for i in range(4 * SIDE)
#for j in range(SIDE)
    finish(batch, top + {{ i // 4 * 4 * ACROSS + i % 4 }} + 4 * y, side + {{ 4 * ACROSS * j }} + 4 * x, total{{ i }}{{ j }});
#endfor
#endfor
}

fn finish(batch: i32, row: i32, column: i32, total: vec4f) {
    let left = p.n - column;
    if row < p.m && left > 0 {
        let place = (batch * p.m + row) * p.stride + p.column + column;
        let result = {{ ACTIVATION or "" }}(total{{ " + bias_at(p.column + column, left)" if "bias" in tensors }});
        out_put(place, left, result{{ " + out_at(place, left)" if ADDS }});
    }
}
