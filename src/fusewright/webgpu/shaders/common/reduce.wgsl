// The sum and the maximum over a workgroup, of four numbers at once. Every thread must call these
// together, and every thread gets the result. Subgroups may have any size from 4 up.

var<workgroup> partials: array<vec4f, {{ THREADS // 4 if SUBGROUPS else THREADS }}>;

fn plus(a: vec4f, b: vec4f) -> vec4f { return a + b; }

#for name, combine, within_subgroup in (("sum", "plus", "subgroupAdd"), ("max", "max", "subgroupMax"))
fn group_{{ name }}(own: vec4f) -> vec4f {
#if SUBGROUPS
    var result = {{ within_subgroup }}(own);
    if subgroup.z == 1u {
        return result;
    }
    if subgroup.x == 0u {
        partials[subgroup.y] = result;
    }
    workgroupBarrier();
    result = partials[0];
    for (var i = 1u; i < subgroup.z; i++) {
        result = {{ combine }}(result, partials[i]);
    }
#else
    // Two steps, of eight numbers and then of an eighth of the threads, take fewer barriers than a tree.
    partials[thread] = own;
    workgroupBarrier();
    if thread < THREADS / 8 {
        var eight = own;
        for (var i = 1; i < 8; i++) {
            eight = {{ combine }}(eight, partials[thread + i * (THREADS / 8)]);
        }
        partials[thread] = eight;
    }
    workgroupBarrier();
    var result = partials[0];
    for (var i = 1; i < THREADS / 8; i++) {
        result = {{ combine }}(result, partials[i]);
    }
#endif
    workgroupBarrier();
    return result;
}
#endfor

fn total_of(own: vec4f) -> f32 { return group_sum(vec4f(sum4(own), 0.0, 0.0, 0.0)).x; }
