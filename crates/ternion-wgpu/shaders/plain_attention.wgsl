// Attention of any shape, with a workgroup for each head of each token. The sums grow in `out` itself.
# include "cache"

var<workgroup> shares: array<f32, THREADS>;
var<workgroup> slots: array<u32, THREADS>;

fn run() {
    let token = group / args.heads;
    let key_head = group % args.heads / (args.heads / args.key_heads);
    let start = group * args.head_dim;
    let end = positions[token] + 1u;
    let begin = window_start(end - 1u);
    var top = NO_SCORE;
    var mass = 0.0;
    for (var first = begin; first < end; first += THREADS) {
        let count = min(end - first, THREADS);
        let slot = cache_start(token, key_head, min(first + thread, end - 1u));
        var score = 0.0;
        for (var at = 0u; at < args.head_dim && thread < count; at++) {
            score += q[start + at] * keys_at(slot + at);
        }
        score = select(NO_SCORE, score * args.scale, thread < count);
        let new_top = value_of(team_max(max(key_of(score), key_of(top)), THREADS));
        let kept = exp(top - new_top);
        top = new_top;
        workgroupBarrier();
        shares[thread] = exp(score - top);
        slots[thread] = slot;
        workgroupBarrier();
        mass = mass * kept + team_sum(shares[thread], THREADS);
        for (var at = thread; at < args.head_dim; at += THREADS) {
            var sum = select(out[start + at] * kept, 0.0, first == begin);
            for (var key = 0u; key < count; key++) {
                sum += shares[key] * values_at(slots[key] + at);
            }
            out[start + at] = select(sum, sum / mass, first + count == end);
        }
    }
}
