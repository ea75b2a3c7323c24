// Attention for prefill. A workgroup takes a tile of one sequence's tokens in one head, and stages `KEYS` positions at
// a time. A team of `LANES` has a token, and each thread every `LANES`th quad of its head.
# include "cache"
# include "spans"

const HEAD_QUADS = LANES * OWN_QUADS;

var<workgroup> staged_keys: array<vec4f, KEYS * HEAD_QUADS>;
var<workgroup> staged_values: array<vec4f, KEYS * HEAD_QUADS>;

// Positions from `end` on may never have been written, so the last stands in for them.
fn stage(token: u32, key_head: u32, first: u32, end: u32) {
    for (var at = thread; at < KEYS * HEAD_QUADS / 2u; at += THREADS) {
        let position = min(first + at / (HEAD_QUADS / 2u), end - 1u);
        let slot = slot_of(token, key_head, position);
        let octet = min(at % (HEAD_QUADS / 2u), args.head_dim / 8u - 1u);
        let key = keys_octet(slot, octet);
        let value = values_octet(slot, octet);
        staged_keys[2u * at] = quad_of(key, false);
        staged_keys[2u * at + 1u] = quad_of(key, true);
        staged_values[2u * at] = quad_of(value, false);
        staged_values[2u * at + 1u] = quad_of(value, true);
    }
}

fn run() {
    let head = group % args.heads;
    // The tiles with the most positions start first.
    let tile = tile_of((args.groups - 1u - group) / args.heads, THREADS / LANES);
    if tile.count == 0u || tile.sequence < args.singles {
        return;
    }
    let lane = thread % LANES;
    let token = tile.first + min(thread / LANES, tile.count - 1u);
    let seen = vec2u(window_start(positions[token]), window_end(token));
    let start = (token * args.heads + head) * args.head_dim;
    # for it in range(OWN_QUADS)
    let query_{{ it }} = q_quad(start, 4u * ({{ it }}u * LANES + lane), args.head_dim) * args.scale;
    var sum_{{ it }} = vec4f();
    # endfor

    var top = NO_SCORE;
    var mass = 0.0;
    let end = window_end(tile.first + tile.count - 1u);
    for (var first = window_start(positions[tile.first]); first < end; first += KEYS) {
        workgroupBarrier();
        stage(tile.first, head / (args.heads / args.key_heads), first, end);
        workgroupBarrier();
        for (var key = 0u; key < min(end - first, KEYS); key += 4u) {
            let own = key * HEAD_QUADS + lane;
            var scores = vec4f();
            # for it in range(OWN_QUADS)
            scores += query_{{ it }} * mat4x4f(
                {% for at in range(4) %}staged_keys[own + {{ at }}u * HEAD_QUADS + {{ it }}u * LANES], {% endfor %}
            );
            # endfor
            let others = first + key + vec4u(0u, 1u, 2u, 3u);
            let is_visible = sees(seen, others);
            scores = capped(team_sums(scores, LANES)) {{ "+ biases_at(token, vec4u(head), others)" if relative_bias }};
            scores = select(vec4f(NO_SCORE), scores, is_visible);
            let new_top = max(top, max(max(scores.x, scores.y), max(scores.z, scores.w)));
            let kept = exp(top - new_top);
            top = new_top;
            let shares = select(vec4f(), exp(scores - top), is_visible);
            mass = mass * kept + total(shares);
            # for it in range(OWN_QUADS)
            sum_{{ it }} = sum_{{ it }} * kept + mat4x4f(
                {% for at in range(4) %}staged_values[own + {{ at }}u * HEAD_QUADS + {{ it }}u * LANES], {% endfor %}
            ) * shares;
            # endfor
        }
    }

    mass = with_sink(mass, top, head);
    # for it in range(OWN_QUADS)
    if thread / LANES < tile.count && 4u * ({{ it }}u * LANES + lane) < args.head_dim {
        out[start / 4u + {{ it }}u * LANES + lane] = sum_{{ it }} / mass;
    }
    # endfor
}
