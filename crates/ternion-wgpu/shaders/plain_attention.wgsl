// Attention of any shape, with a workgroup for each head of each token. The sums grow in `out` itself.
# include "cache"

# for name, head_dim in [("keys", "args.head_dim"), ("values", "args.value_dim")]
fn {{ name }}_number(slot: u32, at: u32) -> f32 {
    var number = {{ name }}_at(slot * {{ head_dim }} + at);
    # if quantized
    number *= {{ name }}_scales_at(scale_index(slot, {{ head_dim }}, at)) / 128.0;
    # endif
    return number;
}
# endfor

var<workgroup> shares: array<f32, THREADS>;
var<workgroup> slots: array<u32, THREADS>;

fn run() {
    let token = group / args.heads;
    let key_head = group % args.heads / (args.heads / args.key_heads);
    let start = group * args.value_dim;
    let end = window_end(token);
    let begin = window_start(positions[token]);
    var top = NO_SCORE;
    var mass = 0.0;
    for (var first = begin; first < end; first += THREADS) {
        let count = min(end - first, THREADS);
        let slot = slot_of(token, key_head, min(first + thread, end - 1u));
        var score = 0.0;
        for (var at = 0u; at < args.head_dim && thread < count; at++) {
            score += q[group * args.head_dim + at] * keys_number(slot, at);
        }
        score = capped(vec4f(score * args.scale)).x + bias_at(token, group % args.heads, first + thread);
        score = select(NO_SCORE, score, thread < count);
        let new_top = value_of(team_max(max(key_of(score), key_of(top)), THREADS));
        let kept = exp(top - new_top);
        top = new_top;
        workgroupBarrier();
        shares[thread] = exp(score - top);
        slots[thread] = slot;
        workgroupBarrier();
        mass = mass * kept + team_sum(shares[thread], THREADS);
        for (var at = thread; at < args.value_dim; at += THREADS) {
            var sum = select(out[start + at] * kept, 0.0, first == begin);
            for (var key = 0u; key < count; key++) {
                sum += shares[key] * values_number(slots[key], at);
            }
            out[start + at] = select(sum, sum / with_sink(mass, top, group % args.heads), first + count == end);
        }
    }
}
