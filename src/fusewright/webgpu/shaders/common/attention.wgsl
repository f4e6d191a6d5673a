// What the three attention shaders share. A workgroup owns 64 rows of one side, and walks along the other 64 at
// a time. Each thread has 4 × 4 of the scores, as a matrix with a column for each of its own rows.
//
// Every product goes through the same 16 KiB, 32 deep at a time, so any head size fits the default limits.
#from "common/tensors.wgsl" import bind with context
#include "common/functions.wgsl"
#for name in ("q", "k", "v", "grad")
{{ bind(name, ALIGNED) }}
#endfor
{{ bind("mask") }}

const CHANNELS = {{ CHANNELS }};
#set DEPTHS = [UNROLL, 8] | min
const DEPTHS = {{ DEPTHS }};
// 32 lines for the own rows and 32 for the columns, of 16 vectors each. Nested, so that the constant indices of an
// unrolled step need no bounds check.
var<workgroup> stage: array<array<array<vec4f, 16>, DEPTHS>, 64 / DEPTHS>;

fn put(line: i32, quad: i32, value: vec4f) { stage[line / DEPTHS][line % DEPTHS][quad] = value; }

// This thread's quad of rows, and of columns. A warp covers 4 × 8 of them.
fn quad_y() -> i32 { return thread / 64 * 4 + thread % 32 / 8; }
fn quad_x() -> i32 { return thread / 32 % 2 * 8 + thread % 8; }

fn multiply(start: mat4x4f) -> mat4x4f {
    var total = start;
    workgroupBarrier();
    for (var step = 0; step < 32 / DEPTHS; step++) {
#for depth in range(DEPTHS)
        {
            let left = stage[step][{{ depth }}][quad_y()];
            let right = stage[32 / DEPTHS + step][{{ depth }}][quad_x()];
#for i in range(4)
            total[{{ i }}] = fma(vec4f(left[{{ i }}]), right, total[{{ i }}]);
#endfor
        }
#endfor
    }
    workgroupBarrier();
    return total;
}

// Rows of one head: where the first lies, how far apart they are, and how many exist.
struct Rows {
    base: i32,
    stride: i32,
    count: i32,
}

#for name in ("q", "k", "v", "grad", "out", "grad_q", "grad_k", "grad_v") if name in tensors
fn rows_of_{{ name }}(batch: i32, head: i32, first: i32) -> Rows {
    let base = p.{{ name }}3 + batch * p.{{ name }}0 + head * p.{{ name }}1 + first * p.{{ name }}2;
    return Rows(base, p.{{ name }}2, p.{{ "keys" if name[-1] in "kv" else "queries" }} - first);
}

fn read_{{ name }}(rows: Rows, i: i32, d: i32) -> vec4f {
    return {{ name }}_at(rows.base + i * rows.stride + d, select(0, CHANNELS - d, i < rows.count));
}

#if tensors[name].written
// Channels from `first` on of this thread's rows, each row times its factor.
fn write_{{ name }}(rows: Rows, first: i32, total: mat4x4f, factors: vec4f) {
    let d = first + 4 * quad_x();
#for r in range(4)
    if 4 * quad_y() + {{ r }} < rows.count {
        {{ name }}_put(rows.base + (4 * quad_y() + {{ r }}) * rows.stride + d, CHANNELS - d, total[{{ r }}] * factors[{{ r }}]);
    }
#endfor
}
#else
// total + weights · rows, for the 64 channels from `first` on.
fn weigh_{{ name }}(start: mat4x4f, weights: mat4x4f, rows: Rows, first: i32) -> mat4x4f {
    var total = start;
    let by_column = transpose(weights);
    for (var half = 0; half < 2; half++) {
#for start in (0, 256)
        {
            let i = {{ start }} + thread;
            put(32 + i / 16, i % 16, read_{{ name }}(rows, 32 * half + i / 16, first + i % 16 * 4));
        }
#endfor
        if quad_x() / 8 == half {
#for j in range(4)
            put(quad_x() % 8 * 4 + {{ j }}, quad_y(), by_column[{{ j }}]);
#endfor
        }
        total = multiply(total);
    }
    return total;
}
#endif
#endfor

// The dot products of each own row with each row of a tile. Half the threads fetch for either side.
#for own, other in (("q", "k"), ("k", "q"), ("grad", "v"), ("v", "grad")) if own in tensors and other in tensors
fn {{ own }}_by_{{ other }}(own: Rows, tile: Rows) -> mat4x4f {
    let quad = thread % 128 / 64 * 8 + thread % 8;
    let depth = thread / 8 % 8 * 4;
    var total = mat4x4f();
    for (var first = 0; first < CHANNELS; first += 32) {
        var block: mat4x4f;
        if thread < 128 {
            block = mat4x4f({% for j in range(4) %}read_{{ own }}(own, 4 * quad + {{ j }}, first + depth), {% endfor %});
        } else {
            block = mat4x4f({% for j in range(4) %}read_{{ other }}(tile, 4 * quad + {{ j }}, first + depth), {% endfor %});
        }
        block = transpose(block);
#for j in range(4)
        put(thread / 128 * 32 + depth + {{ j }}, quad, block[{{ j }}]);
#endfor
        total = multiply(total);
    }
    return total;
}
#endfor

struct Scores {
    value: vec4f,
    slope: vec4f,  // through the cap
    seen: vec4<bool>,
    kept: vec4f,  // what dropout multiplies the weight by
}

// Four scores, of queries i and keys j. Each query sees keys from `start` to before `stop`.
fn scores_of(products: vec4f, batch: i32, head: i32, i: vec4i, j: vec4i, start: vec4i, stop: vec4i) -> Scores {
    var s = Scores(products * p.scale, vec4f(1.0), (j >= start) & (j < stop), vec4f(1.0));
#if CAPPED
    let bent = safe_tanh(s.value / p.softcap);
    s.value = bent * p.softcap;
    s.slope = 1.0 - bent * bent;
#endif
#if "mask" in tensors
    let at = batch * p.mask0 + head * p.mask1 + i * p.mask2 + j * p.mask3;
    let entries = vec4f(mask_one(at.x), mask_one(at.y), mask_one(at.z), mask_one(at.w));
#if tensors["mask"].dtype == "bool"
    s.seen &= entries != vec4f();
#else
    s.seen &= !is_minus_infinity(entries);
    s.value += entries;
#endif
#endif
#if DROPS
    let line = vec4u((batch * p.heads + head) * p.queries + i);
    let key = scramble(scramble(line ^ vec4u(bitcast<u32>(p.seed0))) + bitcast<u32>(p.seed1));
    let stays = vec4i(scramble(key + vec4u(j) * 0x9e3779b9u) >> vec4u(8u)) >= vec4i(p.threshold);
    s.kept = select(vec4f(), vec4f(p.kept_scale), stays);
#endif
    return s;
}
