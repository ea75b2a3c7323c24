// Reductions over a team: `lanes` consecutive threads, a power of two. The whole workgroup must make each call.
// They are made of shuffles, since NVIDIA's own reductions take several times as long.

# for name, kind, join in [
    ("team_sum", "f32", "a + b"), ("team_sums", "vec4f", "a + b"), ("team_max", "u32", "max(a, b)")
]
var<workgroup> {{ name }}_parts: array<{{ kind }}, THREADS / LEAST_SUBGROUP>;

fn {{ name }}_join(a: {{ kind }}, b: {{ kind }}) -> {{ kind }} { return {{ join }}; }

#   if MOST_SUBGROUP > 1
fn {{ name }}_in_subgroup(part: {{ kind }}, lanes: u32) -> {{ kind }} {
    var result = part;
    for (var apart = 1u; apart < MOST_SUBGROUP; apart *= 2u) {
        if apart < min(lanes, subgroup_size) {
            result = {{ name }}_join(result, subgroupShuffleXor(result, apart));
        }
    }
    return result;
}

fn {{ name }}(part: {{ kind }}, lanes: u32) -> {{ kind }} {
    var result = {{ name }}_in_subgroup(part, lanes);
    let count = lanes / subgroup_size;
    if count <= 1u {
        return result;
    }
    let lane = thread % subgroup_size;
    let first = (thread & ~(lanes - 1u)) / subgroup_size;
    workgroupBarrier();
    if lane == 0u {
        {{ name }}_parts[thread / subgroup_size] = result;
    }
    workgroupBarrier();
    result = {{ name }}_parts[first + (lane & (count - 1u))];
    for (var at = subgroup_size; at < count; at += subgroup_size) {
        result = {{ name }}_join(result, {{ name }}_parts[first + at + lane]);
    }
    return {{ name }}_in_subgroup(result, count);
}
#   else
fn {{ name }}(part: {{ kind }}, lanes: u32) -> {{ kind }} {
    var result = part;
    for (var apart = 1u; apart < lanes; apart *= 2u) {
        workgroupBarrier();
        {{ name }}_parts[thread] = result;
        workgroupBarrier();
        result = {{ name }}_join(result, {{ name }}_parts[thread ^ apart]);
    }
    return result;
}
#   endif
# endfor
