// out = activation(a · b + bias), one TILE × TILE block for each workgroup.
//
// Slices 16 deep pass through workgroup memory, stored depth first. Each thread keeps 4 × 4 blocks of the
// result in registers, and fetches the next slice while it multiplies the present one.
#from "common/tensors.wgsl" import bind with context
#include "common/functions.wgsl"
#set SIDE = TILE // 64
#set DEPTHS = [UNROLL, 16] | min
{{ bind("a", ALIGNED[0]) }}
{{ bind("b", ALIGNED[1]) }}
{{ bind("bias") }}
{{ bind("out", ALIGNED_OUT) }}

const TILE = {{ TILE }};
const QUADS = TILE / 4;  // vectors in one depth of a slice
const SLICE = 16 * QUADS;
var<workgroup> slices: array<vec4f, {{ 2 * STAGES }} * SLICE>;  // of a, then of b

// The first TILE threads of each half of the workgroup fetch 4 × 4 elements each. This is which: the quad of
// rows or columns, and of depths. Neighbours in memory go to neighbouring threads, without bank conflicts.
fn share(loader: i32, along_k: bool) -> vec2i {
    return select(vec2i(loader % QUADS, loader / QUADS), vec2i(loader / 32 * 8 + loader % 8, loader / 8 % 4), along_k);
}

#for x in "ab"
// Column j of the result holds depth k + j of four rows of a, or columns of b.
fn fetch_{{ x }}(base: i32, first: i32, count: i32, k: i32) -> mat4x4f {
#if ALONG_K[loop.index0]
    return transpose(mat4x4f(
#for j in range(4)
        {{ x }}_at(base + min(first + {{ j }}, count - 1) * p.{{ x }}_stride + k, p.k - k),
#endfor
    ));
#else
    return mat4x4f(
#for j in range(4)
        {{ x }}_at(base + (k + {{ j }}) * p.{{ x }}_stride + first, select(0, count - first, k + {{ j }} < p.k)),
#endfor
    );
#endif
}
#endfor

fn run(group: i32, t: i32) {
    // Eight rows of tiles advance together, to share b in the cache.
    let tiles = vec2i(ceil_div(p.m, TILE), ceil_div(p.n, TILE));
    let batch = group / (tiles.x * tiles.y);
    let within = group % (tiles.x * tiles.y);
    let band = within / (8 * tiles.y) * 8;
    let height = min(tiles.x - band, 8);
    let top = (band + within % (8 * tiles.y) % height) * TILE;
    let side = within % (8 * tiles.y) / height * TILE;

    let of_a = t < 128;
    let loads = t % 128 < TILE;
    let own = share(t % 128, select({{ ALONG_K[1] | lower }}, {{ ALONG_K[0] | lower }}, of_a));
    let slot = select(SLICE, 0, of_a) + 4 * own.y * QUADS + own.x;
    // A warp covers 4 × 8 blocks, so that its reads of a slice are mostly broadcasts.
    let y = t / 64 * 4 + t % 32 / 8;
    let x = t / 32 % 2 * 8 + t % 8;

#for i in range(4 * SIDE)
#for j in range(SIDE)
    var total{{ i }}{{ j }} = vec4f();
#endfor
#endfor
    var fetched = mat4x4f();
    var stage = 0;
    for (var k = -16; k < p.k; k += 16) {
        if loads && k + 16 < p.k {
            if of_a {
                fetched = fetch_a(p.a_start + batch * p.a_batch, top + 4 * own.x, p.m, k + 16 + 4 * own.y);
            } else {
                fetched = fetch_b(p.b_start + batch * p.b_batch, side + 4 * own.x, p.n, k + 16 + 4 * own.y);
            }
        }
        for (var first = 0; first < 16 && k >= 0; first += {{ DEPTHS }}) {
            // The mask changes nothing, but lets the compiler drop its bounds check on every read.
            let at = vec2u(stage + first * QUADS + vec2i(y, x)) & vec2u({{ 15 + (16 - DEPTHS) * TILE // 4 + (STAGES - 1) * 8 * TILE }}u);
#for depth in range(DEPTHS)
            {
#for s in range(SIDE)
                let left{{ s }} = slices[at.x + {{ depth * TILE // 4 + 16 * s }}u];
                let right{{ s }} = slices[at.y + {{ (16 + depth) * TILE // 4 + 16 * s }}u];
#endfor
#for i in range(4 * SIDE)
#for j in range(SIDE)
                total{{ i }}{{ j }} = fma(vec4f(left{{ i // 4 }}[{{ i % 4 }}]), right{{ j }}, total{{ i }}{{ j }});
#endfor
#endfor
            }
#endfor
        }
#if STAGES == 1
        workgroupBarrier();
#else
        stage ^= 2 * SLICE;
#endif
        if loads {
#for j in range(4)
            slices[stage + slot + {{ j }} * QUADS] = fetched[{{ j }}];
#endfor
        }
        workgroupBarrier();
    }

#for i in range(4 * SIDE)
#for j in range(SIDE)
    finish(batch, top + {{ i // 4 * 64 + i % 4 }} + 4 * y, side + {{ 64 * j }} + 4 * x, total{{ i }}{{ j }});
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
