// Rotates `q` into `out`, and appends `k` and `v` to the cache, as far as each is there. A team takes one of a token's
// `args.parts`: the query head and the key head of that number.
# include "rope"
# if v
#   include "cache"
# endif

# for name, is_normed in [("q", q_norm), ("k", k_norm), ("v", v_norm)] if {"q": q, "k": k, "v": v}[name]
// What the head at `start` is multiplied by. A team calls this together.
fn {{ name }}_inverse_root(start: u32, lanes: u32) -> f32 {
    # if is_normed
    var squares = 0.0;
    for (var at = thread % lanes; at < args.head_dim; at += lanes) {
        squares += {{ name }}[start + at] * {{ name }}[start + at];
    }
    return inverseSqrt(team_sum(squares, lanes) / f32(args.head_dim) + args.{{ name }}_eps);
    # else
    return 1.0;
    # endif
}
# endfor

// `number` is an expression in `at`. A thread takes an element, or a whole group of codes.
# macro append(name, number)
    # if quantized
    for (var first = thread % lanes * GROUP; first < args.head_dim; first += lanes * GROUP) {
        let end = min(first + GROUP, args.head_dim);
        var largest_bits = 0u;
        for (var at = first; at < end; at++) {
            largest_bits = max(largest_bits, magnitude_bits({{ number }}));
        }
        let scale = scale_for(largest_bits);
        {{ name }}_scales_set(scale_index(slot, args.head_dim, first), scale);
        for (var at = first; at < end; at++) {
            {{ name }}_set(slot * args.head_dim + at, code_of({{ number }}, scale));
        }
    }
    # else
    for (var at = thread % lanes; at < args.head_dim; at += lanes) {
        {{ name }}_set(slot * args.head_dim + at, within_f16({{ number }}));
    }
    # endif
# endmacro

fn run() {
    let lanes = args.lanes;
    let part = group * (THREADS / lanes) + thread / lanes;
    let is_live = part < args.rows * args.parts;
    // A team with no head still joins in the reductions.
    let token = min(part / args.parts, args.rows - 1u);
    let head = part % args.parts;

    # if q
    let q_start = (token * args.parts + head) * args.head_dim;
    let q_gain = q_inverse_root(q_start, lanes);
    for (var at = thread % lanes; at < args.head_dim && is_live; at += lanes) {
        out[q_start + at] = q_rotated(token, q_start, at) * q_gain;
    }
    # endif

    # if v
    let start = (token * args.key_heads + min(head, args.key_heads - 1u)) * args.head_dim;
    #   if k
    let k_gain = k_inverse_root(start, lanes);
    #   endif
    let v_gain = v_inverse_root(start, lanes);
    if is_live && head < args.key_heads {
        let slot = slot_of(token, head, positions[token]);
        # if k
        {{ append("keys", "k_rotated(token, start, at) * k_gain") }}
        # endif
        {{ append("values", "v_weighted(start, at) * v_gain") }}
    }
    # endif
}
