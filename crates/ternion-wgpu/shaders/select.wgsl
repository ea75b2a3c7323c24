// Chooses the groups of positions that each token sees. A workgroup takes a token at a time, and each thread a run of its groups.
// It finds the least score that is kept, a byte at a time, and lists the groups in order.
# include "cache"

var<workgroup> counts: array<atomic<u32>, 256>;
var<workgroup> sums: array<u32, THREADS>;
var<workgroup> found: vec2u;

// The bits of a group's score, which are ordered as it is, with NaN last.
fn rank_of(token: u32, slot: u32) -> u32 {
    var score = 0.0;
    for (var head = 0u; head < args.heads; head += 4u) {
        let heads = head + vec4u(0u, 1u, 2u, 3u);
        let starts = (token * args.heads + min(heads, vec4u(args.heads - 1u))) * args.head_dim;
        var products = vec4f();
        for (var at = 0u; at < args.head_dim; at++) {
            var key = keys_at(slot * args.head_dim + at);
            # if quantized
            key *= keys_scales_at(scale_index(slot, args.head_dim, at)) / 128.0;
            # endif
            products += key * vec4f({% for it in "xyzw" %}q[starts.{{ it }} + at], {% endfor %});
        }
        score += total(select(products, vec4f(), (products < vec4f()) | (heads >= vec4u(args.heads))));
    }
    return magnitude_bits(score);
}

// The sum over the threads before this one.
fn sum_before(own: u32) -> u32 {
    var running = own;
    for (var apart = 1u; apart < THREADS; apart *= 2u) {
        workgroupBarrier();
        sums[thread] = running;
        workgroupBarrier();
        running += select(0u, sums[max(thread, apart) - apart], thread >= apart);
    }
    return running - own;
}

// The least rank that is kept, and how many of those that equal it are. This thread's lie from `own.x` up to `own.y`.
fn find_least(own: vec2u) -> vec2u {
    const_assert THREADS == 256u;
    var least = vec2u(0u, args.kept);
    for (var byte = 0u; byte < 4u; byte++) {
        atomicStore(&counts[thread], 0u);
        workgroupBarrier();
        for (var at = own.x; at < own.y; at++) {
            let leading = ranks[at] >> (24u - 8u * byte);
            if leading >> 8u == least.x {
                atomicAdd(&counts[255u - leading % 256u], 1u);
            }
        }
        workgroupBarrier();
        let count = atomicLoad(&counts[thread]);
        let higher = sum_before(count);
        if higher < least.y && higher + count >= least.y {
            found = vec2u((least.x << 8u) | (255u - thread), least.y - higher);
        }
        workgroupBarrier();
        least = found;
    }
    return least;
}

fn run() {
    let room = group * args.stride;
    for (var token = group; token < args.tokens; token += args.groups) {
        let complete = (positions[token] + 1u) / args.size;
        let chosen = token * (args.kept + 1u);
        if complete <= args.kept {
            for (var at = thread; at <= args.kept; at += THREADS) {
                out[chosen + at] = at;
            }
            continue;
        }
        let own = room + min(vec2u(thread, thread + 1u) * divide_up(complete, THREADS), vec2u(complete));
        // The last token's ranks have been read, by other threads than will now write them.
        storageBarrier();
        for (var at = own.x; at < own.y; at++) {
            ranks[at] = rank_of(token, slot_of(token, 0u, (at - room + 1u) * args.size - 1u));
        }
        let least = find_least(own);
        var above = 0u;
        var equal = 0u;
        for (var at = own.x; at < own.y; at++) {
            above += u32(ranks[at] > least.x);
            equal += u32(ranks[at] == least.x);
        }
        above = sum_before(above);
        equal = sum_before(equal);
        for (var at = own.x; at < own.y; at++) {
            if ranks[at] > least.x || (ranks[at] == least.x && equal < least.y) {
                out[chosen + above + min(equal, least.y)] = at - room;
            }
            above += u32(ranks[at] > least.x);
            equal += u32(ranks[at] == least.x);
        }
        if thread == 0u {
            out[chosen + args.kept] = complete;
        }
    }
}
