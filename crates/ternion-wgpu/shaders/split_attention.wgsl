// Attention for decode. A workgroup takes one token, four heads that share a key head (a component each), and one of
// `args.splits` stretches of the context. A team of `LANES` takes four positions at a time, eight elements to a thread.
// With more than one stretch, each leaves its sums, its top score and its mass for `join_attention.wgsl`.
# include "cache"

const TEAMS = THREADS / LANES;
const STRIDE = 4u * TEAMS;

// By element. At the end it has each team's sums instead.
var<workgroup> staged: array<vec4f, 8u * THREADS>;
var<workgroup> tops: array<vec4f, TEAMS>;
var<workgroup> masses: array<vec4f, TEAMS>;

# if k
#   include "rope"

// The new position's key and value by element, which are read from here and not from the cache.
var<workgroup> fresh: array<vec2f, 8u * LANES>;
// The same as the cache holds them: the key's octets, and then the value's.
var<workgroup> fresh_octets: array<vec4u, 2u * LANES>;

// `fresh` is complete.
fn pack_fresh() {
    if thread < 2u * LANES && thread % LANES < args.head_dim / 8u {
        let first = thread % LANES * 8u;
        let which = thread / LANES;
        # for part in range(2)
        let quad_{{ part }} = vec4f({% for at in range(4) %}fresh[first + {{ 4 * part + at }}u][which], {% endfor %});
        # endfor
        # if quantized
        var largest_bits = 0u;
        for (var at = first / GROUP * GROUP; at < min(first / GROUP * GROUP + GROUP, args.head_dim); at++) {
            largest_bits = max(largest_bits, magnitude_bits(fresh[at][which]));
        }
        let scale = scale_for(largest_bits);
        fresh_octets[thread] = vec4u(code_word(quad_0, scale), code_word(quad_1, scale), bitcast<u32>(scale), 0u);
        # else
        fresh_octets[thread] = vec4u(saturated_words(quad_0), saturated_words(quad_1));
        # endif
    }
}

#   if quantized
fn code_word(quad: vec4f, scale: f32) -> u32 {
    return 0u {% for at in range(4) %}| (i8_bits(code_of(quad[{{ at }}], scale)) << {{ 8 * at }}u) {% endfor %};
}
#   endif

fn fresh_octet(octet: u32, which: u32) -> vec4u { return fresh_octets[which * LANES + octet]; }

fn append_fresh(slot: u32, octet: u32) {
    # for name in ["keys", "values"]
    let of_{{ name }} = fresh_octet(octet, {{ loop.index0 }}u);
    {{ name }}[slot * (args.head_dim / 8u) + octet] = of_{{ name }}{{ ".xy" if quantized }};
    #   if quantized
    if 8u * octet % GROUP == 0u {
        {{ name }}_scales_set(scale_index(slot, args.head_dim, 8u * octet), from_bits(of_{{ name }}.z));
    }
    #   endif
    # endfor
}
# endif

// A thread's elements of the token's own heads, `THREADS` apart, before they are normalized.
const TURNS = (8u * LANES + THREADS - 1u) / THREADS;
struct Incoming {
    queries: array<vec4f, TURNS>,
    key_values: array<vec2f, TURNS>,
    query_squares: vec4f,
    key_value_squares: vec4f,
}

// It only loads, so that all of this is on its way while the cache is looked up.
fn incoming_of(token: u32, key_head: u32, heads: vec4u) -> Incoming {
    let starts = (token * args.heads + heads) * args.head_dim;
    let start = (token * args.key_heads + key_head) * args.head_dim;
    var it: Incoming;
    for (var turn = 0u; turn < TURNS; turn++) {
        let is_within = turn * THREADS + thread < args.head_dim;
        let at = min(turn * THREADS + thread, args.head_dim - 1u);
        let queries = vec4f({% for head in "xyzw" %}q[starts.{{ head }} + at], {% endfor %});
        # if k
        it.queries[turn] = vec4f({% for head in "xyzw" %}q_rotated(token, starts.{{ head }}, at), {% endfor %});
        it.key_values[turn] = vec2f(k_rotated(token, start, at), v_weighted(start, at));
        let key_value = vec4f(k[start + at], v[start + at], 0.0, 0.0);
        it.query_squares += select(vec4f(), queries * queries, is_within);
        it.key_value_squares += select(vec4f(), key_value * key_value, is_within);
        # else
        it.queries[turn] = queries;
        # endif
    }
    return it;
}

fn stage(incoming: Incoming) {
    var it = incoming;
    var query_gains = vec4f(args.scale);
    # if q_norm
    query_gains *= inverseSqrt(team_sums(it.query_squares, THREADS) / f32(args.head_dim) + args.q_eps);
    # endif
    # if k_norm or v_norm
    let roots = inverseSqrt(team_sums(it.key_value_squares, THREADS).xy / f32(args.head_dim) + vec2f(args.k_eps, args.v_eps));
    # endif
    for (var turn = 0u; turn < TURNS; turn++) {
        let at = turn * THREADS + thread;
        if at < 8u * LANES {
            staged[at % 8u * LANES + at / 8u] = select(vec4f(), it.queries[turn] * query_gains, at < args.head_dim);
            # if k
            fresh[at] = it.key_values[turn] * vec2f({{ "roots.x" if k_norm else "1.0" }}, {{ "roots.y" if v_norm else "1.0" }});
            # endif
        }
    }
    workgroupBarrier();
    # if k
    pack_fresh();
    workgroupBarrier();
    # endif
}

# macro fetch(first)
    # for it in range(4)
    let slot_{{ it }} = slot_of(token, key_head, min({{ first }} + {{ it }}u * TEAMS + team, end - 1u));
    # endfor
    # for it in range(4)
    key_{{ it }} = keys_octet(slot_{{ it }}, octet);
    value_{{ it }} = values_octet(slot_{{ it }}, octet);
    # endfor
# endmacro

fn hand_in(row: u32, split: u32, element: u32, sum: f32, top: f32, mass: f32) {
    if args.splits == 1u {
        out[row * args.head_dim + element] = sum / with_sink(mass, top, row % args.heads);
        return;
    }
    let start = (row * args.splits + split) * (args.head_dim + 4u);
    stretches[start + element] = sum;
    if element == 0u {
        stretches[start + args.head_dim] = top;
        stretches[start + args.head_dim + 1u] = mass;
    }
}

fn run() {
    let sharing = args.heads / args.key_heads;
    let fours = divide_up(sharing, 4u);
    let split = group % args.splits;
    let first_head = group / args.splits % fours * 4u;
    let key_head = group / args.splits / fours % args.key_heads;
    let token = group / args.splits / fours / args.key_heads;
    let heads = key_head * sharing + min(first_head + vec4u(0u, 1u, 2u, 3u), vec4u(sharing - 1u));

    let position = positions[token];
    let incoming = incoming_of(token, key_head, heads);
    let stretch = divide_up(window_end(token) - window_start(position), STRIDE * args.splits) * STRIDE;
    let begin = window_start(position) + split * stretch;
    let end = min(begin + stretch, window_end(token));
    let team = thread / LANES;
    let lane = thread % LANES;
    // A lane past the head repeats the last, with queries of zero.
    let octet = min(lane, args.head_dim / 8u - 1u);
    # for it in range(4)
    var key_{{ it }}: vec4u;
    var value_{{ it }}: vec4u;
    # endfor
    # if k
    let fresh_slot = slot_of(token, key_head, position);
    # endif
    {{ fetch("begin") }}
    stage(incoming);
    # if k
    if split == 0u && first_head == 0u && thread == octet {
        append_fresh(fresh_slot, octet);
    }
    # endif

    # for part in range(2)
    let queries_{{ part }} = mat4x4f({% for at in range(4) %}staged[{{ 4 * part + at }}u * LANES + lane], {% endfor %});
    # endfor
    # for at in range(8)
    var sum_{{ at }} = vec4f();
    # endfor
    var top = vec4f(NO_SCORE);
    var mass = vec4f();
    for (var first = begin; first < end; first += STRIDE) {
        # for it in range(4)
        let position_{{ it }} = first + {{ it }}u * TEAMS + team;
        #   if k
        if min(position_{{ it }}, end - 1u) == position {
            key_{{ it }} = fresh_octet(octet, 0u);
            value_{{ it }} = fresh_octet(octet, 1u);
        }
        #   endif
        # endfor
        var new_top = top;
        # for it in range(4)
        let scores_{{ it }} =
            capped(team_sums(queries_0 * quad_of(key_{{ it }}, false) + queries_1 * quad_of(key_{{ it }}, true), LANES))
            {{ "+ biases_at(token, heads, vec4u(position_" ~ it ~ "))" if relative_bias }};
        new_top = max(new_top, scores_{{ it }});
        # endfor
        let kept = exp(top - new_top);
        top = new_top;
        # for it in range(4)
        let shares_{{ it }} = select(vec4f(), exp(scores_{{ it }} - top), position_{{ it }} < end);
        # endfor
        mass = mass * kept + shares_0 + shares_1 + shares_2 + shares_3;
        let shares = mat4x4f(shares_0, shares_1, shares_2, shares_3);
        # for words in ["xy", "zw"]
        #   set part = loop.index0
        #   for it in range(4)
        let {{ words }}_{{ it }} = quad_of(value_{{ it }}, {{ part }}u == 1u);
        #   endfor
        #   for at in "xyzw"
        #     set sum = "sum_" ~ (4 * part + loop.index0)
        {{ sum }} = {{ sum }} * kept
            + shares * vec4f({% for it in range(4) %}{{ words }}_{{ it }}.{{ at }}, {% endfor %});
        #   endfor
        # endfor
        if first + STRIDE < end {
            {{ fetch("first + STRIDE") }}
        }
    }

    workgroupBarrier();
    # for at in range(8)
    staged[{{ at }}u * THREADS + thread] = sum_{{ at }};
    # endfor
    if lane == 0u {
        tops[team] = top;
        masses[team] = mass;
    }
    workgroupBarrier();
    for (var other = 0u; other < TEAMS; other++) {
        top = max(top, tops[other]);
    }
    for (var at = thread; at < 8u * LANES; at += THREADS) {
        let element = at % LANES * 8u + at / LANES;
        var sum = vec4f();
        mass = vec4f();
        for (var other = 0u; other < TEAMS; other++) {
            let kept = exp(tops[other] - top);
            sum += kept * staged[at / LANES * THREADS + other * LANES + at % LANES];
            mass += kept * masses[other];
        }
        # for head in "xyzw"
        if first_head + {{ loop.index0 }}u < sharing && element < args.head_dim {
            let row = token * args.heads + heads.{{ head }};
            hand_in(row, split, element, sum.{{ head }}, top.{{ head }}, mass.{{ head }});
        }
        # endfor
    }
}
