// The entry point of every shader. A shader reads its uniforms from `p`, and defines `run(group, tid)`, which is
// called for each thread of each workgroup.

struct Uniforms {
    first_group: i32,
    end_group: i32,
    grid_x: i32,  // more than 65,535 workgroups spill into a second dimension
    nan: u32,  // WGSL has no NaN literal
#for name, type in uniform_types.items()
    {{ name }}: {{ type }},
#endfor
}
@group(0) @binding(0) var<uniform> p: Uniforms;

const THREADS = {{ THREADS }};
const LOWEST = -3.4028234e38f;
const LANES = vec4i(0, 1, 2, 3);

fn nan() -> f32 { return bitcast<f32>(p.nan); }
// These test the bits, since compilers may assume that there are neither NaNs nor infinities.
fn is_nan(x: vec4f) -> vec4<bool> { return (bitcast<vec4u>(x) & vec4u(0x7fffffffu)) > vec4u(0x7f800000u); }
fn is_finite(x: vec4f) -> vec4<bool> { return (bitcast<vec4u>(x) & vec4u(0x7fffffffu)) < vec4u(0x7f800000u); }
fn is_minus_infinity(x: vec4f) -> vec4<bool> { return bitcast<vec4u>(x) == vec4u(0xff800000u); }
fn sum4(x: vec4f) -> f32 { return (x.x + x.y) + (x.z + x.w); }
fn max4(x: vec4f) -> f32 { return max(max(x.x, x.y), max(x.z, x.w)); }
fn dot_add(a: vec4f, b: vec4f, acc: f32) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, acc))));
}
fn ceil_div(a: i32, b: i32) -> i32 { return (a + b - 1) / b; }

var<private> thread: i32;
#if SUBGROUPS
var<private> subgroup: vec3u;  // lane, subgroup index, number of subgroups
#endif

#include shader ~ ".wgsl"

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) workgroup_id: vec3u,
    @builtin(local_invocation_index) index: u32,
#if SUBGROUPS
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_id) subgroup_id: u32,
    @builtin(num_subgroups) num_subgroups: u32,
#endif
) {
    thread = i32(index);
#if SUBGROUPS
    subgroup = vec3u(lane, subgroup_id, num_subgroups);
#endif
    let group = p.first_group + i32(workgroup_id.y) * p.grid_x + i32(workgroup_id.x);
    if group < p.end_group {
        run(group, i32(index));
    }
}
