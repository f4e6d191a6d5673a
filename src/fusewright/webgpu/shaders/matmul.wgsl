// out = activation(a · b + bias), with one TILE × TILE output tile for each workgroup.
//
// Tiles of a and b, BLOCK_K deep, are staged in workgroup memory with K outermost. Each thread accumulates
// THREAD_TILES × THREAD_TILES tiles of 4 × 4 in registers, and prefetches the next K tile while it multiplies this one.
//
// b may be the transpose of a quantised weight, which is dequantised as it is staged. Its 4 × 4 fragments are stored
// transposed, since a thread has a run of K, and it must write whole vectors.
#from "common/tensors.wgsl" import bind with context
#from "common/quantized.wgsl" import quantized_weights with context
#include "common/gemm_store.wgsl"
#set SIDE_THREADS = TILE // 4 // THREAD_TILES
#set FRAGMENTS = TILE * BLOCK_K // 16
#set QUANTIZED = tensors.b.dtype is not string
#set K_UNROLL = [[UNROLL, 4 * QUANTIZED] | max, BLOCK_K] | min
{{ bind("a", ALIGNED_A) }}
{{ quantized_weights("b", tensors.b.dtype) if QUANTIZED else bind("b", ALIGNED_B) }}

const TILE = {{ TILE }};
const BLOCK_K = {{ BLOCK_K }};
const SIDE_THREADS = {{ SIDE_THREADS }};  // threads along each side of the tile

// [k][thread tile][thread]. The arrays are nested, so that constant indices need no bounds check.
alias SharedTile = array<array<array<vec4f, SIDE_THREADS>, {{ THREAD_TILES }}>, BLOCK_K>;
var<workgroup> smem_a: SharedTile;
var<workgroup> smem_b: SharedTile;

#for x in ("a" if QUANTIZED else "ab")
#set k_major = K_MAJOR[loop.index0]
// The 4 × 4 fragment that this thread loads: the index of its four rows of a or columns of b, and its first k.
// Adjacent threads load adjacent memory, and store it without bank conflicts.
fn fragment_of_{{ x }}() -> vec2i {
    let i = thread % {{ FRAGMENTS }};
#if k_major
    return vec2i(i / (2 * BLOCK_K) * 8 + i % 8, i / 8 % (BLOCK_K / 4) * 4);
#else
    return vec2i(i % (TILE / 4), i / (TILE / 4) * 4);
#endif
}

// Nothing here may use the loaded values, or the thread would stall on them.
fn prefetch_{{ x }}(batch: i32, origin: i32, k: i32) -> mat4x4f {
    let coord = vec2i(origin + 4 * fragment_of_{{ x }}().x, k + fragment_of_{{ x }}().y).{{ "xy" if k_major else "yx" }};
    let first = p.{{ x }}_offset + batch * p.{{ x }}_batch_stride + coord.x * p.{{ x }}_stride + coord.y;
    return mat4x4f({% for j in range(4) %}{{ x }}_load4(first + {{ j }} * p.{{ x }}_stride, 4), {% endfor %});
}

// Elements past K become 0. Rows past M and columns past N give results that are not stored.
fn stage_{{ x }}(fragment: mat4x4f, k: i32) {
    let coord = fragment_of_{{ x }}();
    let by_k = {{ "transpose(fragment)" if k_major else "fragment" }};
#for j in range(4)
    smem_{{ x }}[coord.y + {{ j }}][coord.x / SIDE_THREADS][coord.x % SIDE_THREADS] =
        {{ "by_k[%d]" % j if EVEN_K else "select(vec4f(), by_k[%d], k + coord.y + %d < p.k)" % (j, j) }};
#endfor
}
#endfor

#if QUANTIZED
// A thread takes half a block of one row of the weight, which is a column of b.
fn prefetch_b(batch: i32, origin: i32, k: i32) -> b_Chunk {
    let i = thread % TILE;
    return b_chunk(origin + i % (TILE / 4) * 4 + i / (TILE / 4), (batch * p.b_batch_stride + k) / 32);
}

fn stage_b(chunk: b_Chunk, k: i32) {
    let i = thread % TILE;
    let first = thread % {{ FRAGMENTS }} / TILE * 16;
#for half in range(2)
    if (k + first) % 32 == {{ 16 * half }} {
#for j in range(4)
        smem_b[first + {{ 4 * j }} + i / (TILE / 4)][i % (TILE / 4) / SIDE_THREADS][i % SIDE_THREADS] = b_quad{{ 4 * half + j }}(chunk);
#endfor
    }
#endfor
}
#endif

#set fragment_b = "fragment_b" if QUANTIZED or FRAGMENTS == THREADS else "fragment"
#macro prefetch(k)
#if FRAGMENTS == THREADS
        fragment = prefetch_a(batch, m_start, {{ k }});
        fragment_b = prefetch_b(batch, n_start, {{ k }});
#else
        if tid < {{ FRAGMENTS }} {
            fragment = prefetch_a(batch, m_start, {{ k }});
        } else if tid < {{ 2 * FRAGMENTS }} {
            {{ fragment_b }} = prefetch_b(batch, n_start, {{ k }});
        }
#endif
#endmacro

fn run(group: i32, tid: i32) {
    // Grouped ordering: eight rows of tiles advance together, to reuse b in the cache.
    let tiles = vec2i(ceil_div(p.m, TILE), ceil_div(p.n, TILE));
    let batch = group / (tiles.x * tiles.y);
    let tile_id = group % (tiles.x * tiles.y);
    let first_tile_m = tile_id / (8 * tiles.y) * 8;
    let group_size_m = min(tiles.x - first_tile_m, 8);
    let m_start = (first_tile_m + tile_id % (8 * tiles.y) % group_size_m) * TILE;
    let n_start = tile_id % (8 * tiles.y) / group_size_m * TILE;
    // A warp covers 4 × 8 thread tiles, so that most of its reads of workgroup memory are broadcasts.
    let y = tid / (4 * SIDE_THREADS) * 4 + tid % 32 / 8;
    let x = tid / 32 % (SIDE_THREADS / 8) * 8 + tid % 8;

#for i in range(4 * THREAD_TILES)
#for j in range(THREAD_TILES)
    var acc{{ i }}{{ j }} = vec4f();
#endfor
#endfor
    var fragment: mat4x4f;
    var fragment_b: {{ "b_Chunk" if QUANTIZED else "mat4x4f" }};
    {{ "b_prepare();" if QUANTIZED }}
{{ prefetch("0") }}
    for (var k = 0; k < p.k; k += BLOCK_K) {
        workgroupBarrier();
#if FRAGMENTS == THREADS
        stage_a(fragment, k);
        stage_b(fragment_b, k);
#else
        if tid < {{ FRAGMENTS }} {
            stage_a(fragment, k);
        } else if tid < {{ 2 * FRAGMENTS }} {
            stage_b({{ fragment_b }}, k);
        }
#endif
        workgroupBarrier();
{{ prefetch("k + BLOCK_K") }}
        {{ "for (var first = 0; first < BLOCK_K; first += %d) {" % K_UNROLL if K_UNROLL < BLOCK_K else "{ const first = 0;" }}
#for kk in range(K_UNROLL)
#for s in range(THREAD_TILES) if QUANTIZED and kk % 4 == 0
            let b_by_k{{ kk // 4 }}_{{ s }} = transpose(mat4x4f({% for j in range(4) %}smem_b[first + {{ kk + j }}][{{ s }}][x], {% endfor %}));
#endfor
            {
#for s in range(THREAD_TILES)
                let a_vec{{ s }} = smem_a[first + {{ kk }}][{{ s }}][y];
                let b_vec{{ s }} = {{ "b_by_k%d_%d[%d]" % (kk // 4, s, kk % 4) if QUANTIZED else "smem_b[first + %d][%d][x]" % (kk, s) }};
#endfor
#for i in range(4 * THREAD_TILES)
#for j in range(THREAD_TILES)
                acc{{ i }}{{ j }} = fma(vec4f(a_vec{{ i // 4 }}[{{ i % 4 }}]), b_vec{{ j }}, acc{{ i }}{{ j }});
#endfor
#endfor
            }
#endfor
        }
    }

#for i in range(4 * THREAD_TILES)
#for j in range(THREAD_TILES)
    store_result(batch, m_start + {{ i // 4 * 4 * SIDE_THREADS + i % 4 }} + 4 * y, n_start + {{ 4 * SIDE_THREADS * j }} + 4 * x, acc{{ i }}{{ j }});
#endfor
#endfor
}
