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

// Every workgroup that reads the new position writes it, and all write the same.
fn append(token: u32, key_head: u32) {
    let start = (token * args.key_heads + key_head) * args.head_dim;
    let gain = k_inverse_root(start, THREADS);
    for (var at = thread; at < args.head_dim; at += THREADS) {
        staged[4u * THREADS + at] = vec4f(within_f16(k_rotated(token, start, at) * gain), within_f16(v[start + at]), 0.0, 0.0);
    }
    workgroupBarrier();
    if 8u * thread < args.head_dim {
        var key = vec4u();
        var value = vec4u();
        for (var word = 0u; word < 4u; word++) {
            let even = staged[4u * THREADS + 8u * thread + 2u * word];
            let odd = staged[4u * THREADS + 8u * thread + 2u * word + 1u];
            key[word] = pack2x16float(vec2f(even.x, odd.x));
            value[word] = pack2x16float(vec2f(even.y, odd.y));
        }
        let slot = cache_start(token, key_head, positions[token]) / 8u + thread;
        keys[slot] = key;
        values[slot] = value;
    }
    storageBarrier();
}
# endif

fn stage_queries(token: u32, heads: vec4u) {
    let starts = (token * args.heads + heads) * args.head_dim;
    var gains = vec4f(args.scale);
    # if k
    gains *= vec4f({% for head in range(4) %}q_inverse_root(starts[{{ head }}], LANES), {% endfor %});
    # endif
    for (var at = thread; at < 8u * LANES; at += THREADS) {
        var element = vec4f();
        if at < args.head_dim {
            # for head in range(4)
            element[{{ head }}] = {{ "q_rotated(token, starts[" ~ head ~ "], at)" if k else "q[starts[" ~ head ~ "] + at]" }};
            # endfor
        }
        staged[at] = element * gains;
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
    let stretch = divide_up(position + 1u - window_start(position), STRIDE * args.splits) * STRIDE;
    let begin = window_start(position) + split * stretch;
    let end = min(begin + stretch, position + 1u);
    stage_queries(token, heads);
    # if k
    if begin <= position && position < end {
        append(token, key_head);
    }
    # endif
    workgroupBarrier();

    let team = thread / LANES;
    let lane = thread % LANES;
    // A lane past the head repeats the last, with queries of zero.
    let octet = min(lane, args.head_dim / 8u - 1u);
    # for part in range(2)
    let queries_{{ part }} = mat4x4f({% for at in range(4) %}staged[8u * lane + {{ 4 * part + at }}u], {% endfor %});
    // A column for each head.
    var sums_{{ part }} = mat4x4f();
    # endfor
    var top = vec4f(NO_SCORE);
    var mass = vec4f();
    for (var first = begin; first < end; first += STRIDE) {
        # for it in range(4)
        let position_{{ it }} = first + {{ it }}u * TEAMS + team;
        let slot_{{ it }} = cache_start(token, key_head, min(position_{{ it }}, end - 1u)) / 8u + octet;
        # endfor
        # for it in range(4)
        let key_{{ it }} = keys[slot_{{ it }}];
        let value_{{ it }} = values[slot_{{ it }}];
        # endfor
        var new_top = top;
        # for it in range(4)
        let scores_{{ it }} = team_sums(queries_0 * f16_quad(key_{{ it }}.xy) + queries_1 * f16_quad(key_{{ it }}.zw), LANES);
        new_top = max(new_top, scores_{{ it }});
        # endfor
        let kept = exp(top - new_top);
        top = new_top;
        # for it in range(4)
        let shares_{{ it }} = select(vec4f(), exp(scores_{{ it }} - top), position_{{ it }} < end);
        # endfor
        mass = mass * kept + shares_0 + shares_1 + shares_2 + shares_3;
        let by_head = transpose(mat4x4f(shares_0, shares_1, shares_2, shares_3));
        # for part, words in [(0, "xy"), (1, "zw")]
        let values_{{ part }} = mat4x4f({% for it in range(4) %}f16_quad(value_{{ it }}.{{ words }}), {% endfor %});
        #   for head in range(4)
        sums_{{ part }}[{{ head }}] = sums_{{ part }}[{{ head }}] * kept[{{ head }}] + values_{{ part }} * by_head[{{ head }}];
        #   endfor
        # endfor
    }

    workgroupBarrier();
    # for part in range(2)
    let by_element_{{ part }} = transpose(sums_{{ part }});
    #   for at in range(4)
    staged[{{ 4 * part + at }}u * THREADS + thread] = by_element_{{ part }}[{{ at }}];
    #   endfor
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
        for (var head = 0u; head < min(sharing - first_head, 4u) && element < args.head_dim; head++) {
            let row = token * args.heads + heads[head];
            if args.splits == 1u {
                out[row * args.head_dim + element] = sum[head] / mass[head];
                continue;
            }
            let start = (row * args.splits + split) * (args.head_dim + 2u);
            stretches[start + element] = sum[head];
            if element == 0u {
                stretches[start + args.head_dim] = top[head];
                stretches[start + args.head_dim + 1u] = mass[head];
            }
        }
    }
}
