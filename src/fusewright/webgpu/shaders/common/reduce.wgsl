// Workgroup-wide sum and max, of four values at once. Every thread must call these together, and every thread gets
// the result. Subgroups may have any size from 4 up.

var<workgroup> partials: array<vec4f, {{ THREADS // 4 if SUBGROUPS else THREADS }}>;

fn plus(a: vec4f, b: vec4f) -> vec4f { return a + b; }

#for name, combine, subgroup_op in (("sum", "plus", "subgroupAdd"), ("max", "max", "subgroupMax"))
fn workgroup_{{ name }}(value: vec4f) -> vec4f {
#if SUBGROUPS
    var result = {{ subgroup_op }}(value);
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
    // Two levels, over 8 and then THREADS / 8 values, take fewer barriers than a tree.
    partials[thread] = value;
    workgroupBarrier();
    if thread < THREADS / 8 {
        var partial = value;
        for (var i = 1; i < 8; i++) {
            partial = {{ combine }}(partial, partials[thread + i * (THREADS / 8)]);
        }
        partials[thread] = partial;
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

fn workgroup_sum_all(value: vec4f) -> f32 { return workgroup_sum(vec4f(sum4(value), 0.0, 0.0, 0.0)).x; }
