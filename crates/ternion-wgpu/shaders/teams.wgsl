// Reductions over a team: `lanes` consecutive threads, a power of two. The whole workgroup must make each call.

# for name, kind, whole, join in [
    ("team_sum", "f32", "subgroupAdd", "a + b"),
    ("team_sums", "vec4f", "subgroupAdd", "a + b"),
    ("team_max", "u32", "subgroupMax", "max(a, b)"),
]
var<workgroup> {{ name }}_parts: array<{{ kind }}, THREADS / LEAST_SUBGROUP>;

fn {{ name }}_join(a: {{ kind }}, b: {{ kind }}) -> {{ kind }} { return {{ join }}; }

fn {{ name }}(part: {{ kind }}, lanes: u32) -> {{ kind }} {
    var result = part;
    # if MOST_SUBGROUP > 1
    if lanes < subgroup_size {
        for (var apart = 1u; apart < lanes; apart *= 2u) {
            result = {{ name }}_join(result, subgroupShuffleXor(result, apart));
        }
        return result;
    }
    result = {{ whole }}(result);
    if lanes == subgroup_size {
        return result;
    }
    let lane = thread % subgroup_size;
    workgroupBarrier();
    if lane == 0u {
        {{ name }}_parts[thread / subgroup_size] = result;
    }
    workgroupBarrier();
    result = {{ kind }}();
    for (var at = lane; at < lanes / subgroup_size; at += subgroup_size) {
        result = {{ name }}_join(result, {{ name }}_parts[(thread & ~(lanes - 1u)) / subgroup_size + at]);
    }
    return {{ whole }}(result);
    # else
    for (var apart = 1u; apart < lanes; apart *= 2u) {
        workgroupBarrier();
        {{ name }}_parts[thread] = result;
        workgroupBarrier();
        result = {{ name }}_join(result, {{ name }}_parts[thread ^ apart]);
    }
    return result;
    # endif
}
# endfor
