// Mamba2 and the gated delta rule. A workgroup keeps `ROWS` rows of one head's state in registers for a whole sequence,
// and stages `TOKENS` tokens at a time. A team of `LANES` has two rows, and each thread two quads of both.
# include "continuing"

const ROWS = 2u * THREADS / LANES;
const KEY_QUADS = 2u * LANES;

var<workgroup> keys: array<vec4f, TOKENS * KEY_QUADS>;
var<workgroup> queries: array<vec4f, TOKENS * KEY_QUADS>;
var<workgroup> values: array<f32, TOKENS * ROWS>;
// The decay, what multiplies the update, and what multiplies the key and the query.
var<workgroup> gates: array<vec4f, TOKENS>;

fn gates_of(token: u32, head: u32, squares: vec2f) -> vec4f {
    let raw = steps[token * args.heads + head] + step_bias[head];
    let step = select(max(raw, 0.0) + log1p(exp(-abs(raw))), raw, is_nan(raw));
    # if beta
    let gains = inverseSqrt((squares + args.key_eps) * vec2f(1.0, f32(args.key_dim)));
    return vec4f(exp(step * rates[head]), sigmoid(beta[token * args.heads + head]), gains);
    # else
    let limited = select(clamp(step, args.least_step, args.most_step), step, is_nan(step));
    return vec4f(exp(limited * rates[head]), limited, 1.0, 1.0);
    # endif
}

// A team stages each token's key and query.
fn stage(first: u32, count: u32, head: u32, first_row: u32) {
    let key_head = select(head / (args.heads / args.key_heads), head % args.key_heads, args.alternating == 1u);
    for (var turn = 0u; turn < count; turn += THREADS / LANES) {
        let token = turn + thread / LANES;
        let start = (first + min(token, count - 1u)) * args.input_width + key_head * args.key_dim;
        var squares = vec4f();
        for (var quad = thread % LANES; quad < KEY_QUADS && token < count; quad += LANES) {
            let key = x_quad(start + args.keys_start, 4u * quad, args.key_dim);
            let query = x_quad(start + args.queries_start, 4u * quad, args.key_dim);
            keys[token * KEY_QUADS + quad] = key;
            queries[token * KEY_QUADS + quad] = query;
            squares += vec4f(dot(key, key), dot(query, query), 0.0, 0.0);
        }
        # if beta
        squares = team_sums(squares, LANES);
        # endif
        if token < count && thread % LANES == 0u {
            gates[token] = gates_of(first + token, head, squares.xy);
        }
    }
    for (var at = thread; at < count * ROWS; at += THREADS) {
        let row = head * args.value_dim + min(first_row + at % ROWS, args.value_dim - 1u);
        values[at] = x[(first + at / ROWS) * args.input_width + args.values_start + row];
    }
}

fn state_start(slot: u32, head: u32, row: u32) -> u32 {
    return ((slot * args.heads + head) * args.value_dim + min(row, args.value_dim - 1u)) * args.key_dim;
}

fn save(start: u32, quad: u32, state: vec4f) {
    # if state_in_quads
    if 4u * quad < args.key_dim {
        store[start / 4u + quad] = state;
    }
    # else
    for (var at = 4u * quad; at < min(4u * quad + 4u, args.key_dim); at++) {
        store[start + at] = state[at % 4u];
    }
    # endif
}

fn run() {
    let blocks = divide_up(args.value_dim, ROWS);
    let first_row = group % blocks * ROWS;
    let head = group / blocks % args.heads;
    let sequence = group / blocks / args.heads;
    let lane = thread % LANES;
    let own = thread / LANES * 2u;
    let row = first_row + own;
    if continues(sequence) {
        return;
    }
    var last = sequence;
    while continues(last + 1u) {
        last++;
    }

    // The thread's first quads and its second, each with a column for each row.
    var low = mat2x4f();
    var high = mat2x4f();
    let source = slots[2u * sequence];
    if source != NO_SLOT {
        # for it in range(2)
        low[{{ it }}] = store_quad(state_start(source, head, row + {{ it }}u), 4u * lane, args.key_dim);
        high[{{ it }}] = store_quad(state_start(source, head, row + {{ it }}u), 4u * (LANES + lane), args.key_dim);
        # endfor
    }

    let end = spans[2u * last] + spans[2u * last + 1u];
    for (var first = spans[2u * sequence]; first < end; first += TOKENS) {
        let count = min(end - first, TOKENS);
        workgroupBarrier();
        stage(first, count, head, first_row);
        workgroupBarrier();
        for (var token = 0u; token < count; token++) {
            let gate = gates[token];
            let at = token * KEY_QUADS + lane;
            let key = mat2x4f(keys[at], keys[at + LANES]) * gate.z;
            let value = vec2f(values[token * ROWS + own], values[token * ROWS + own + 1u]);
            low *= gate.x;
            high *= gate.x;
            # if beta
            let recalled = key[0] * low + key[1] * high;
            let update = gate.y * (value - vec2f(team_sum(recalled.x, LANES), team_sum(recalled.y, LANES)));
            # else
            let update = gate.y * value;
            # endif
            low += mat2x4f(key[0] * update.x, key[0] * update.y);
            high += mat2x4f(key[1] * update.x, key[1] * update.y);
            let parts = queries[at] * low + queries[at + LANES] * high;
            let read = vec2f(team_sum(parts.x, LANES), team_sum(parts.y, LANES)) * gate.w;
            if lane < 2u && row + lane < args.value_dim {
                let results = read {{ "+ skip[head] * value" if skip }};
                out[((first + token) * args.heads + head) * args.value_dim + row + lane] = results[lane];
            }
            let later = end - 1u - first - token;
            if later <= last - sequence {
                # for it in range(2)
                if row + {{ it }}u < args.value_dim {
                    let start = state_start(slots[2u * (last - later) + 1u], head, row + {{ it }}u);
                    save(start, lane, low[{{ it }}]);
                    save(start, LANES + lane, high[{{ it }}]);
                }
                # endfor
            }
        }
    }
}
