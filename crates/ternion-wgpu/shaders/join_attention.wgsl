// Joins the stretches of `split_attention.wgsl`, with a workgroup for each head of each token.

var<workgroup> shares: array<f32, THREADS>;

fn run() {
    let pitch = args.head_dim + 2u;
    let start = group * args.splits * pitch;
    let own = start + min(thread, args.splits - 1u) * pitch + args.head_dim;
    let top = stretches[own];
    let mass = stretches[own + 1u];
    let highest = value_of(team_max(key_of(top), THREADS));
    let kept = select(0.0, exp(top - highest), thread < args.splits);
    let sink = {{ "exp(min(sinks[group % args.heads] - highest, 80.0))" if sinks else "0.0" }};
    shares[thread] = kept / (team_sum(kept * mass, THREADS) + sink);
    workgroupBarrier();
    for (var at = thread; at < args.head_dim; at += THREADS) {
        var sum = 0.0;
        for (var split = 0u; split < args.splits; split++) {
            sum += shares[split] * stretches[start + split * pitch + at];
        }
        out[group * args.head_dim + at] = sum;
    }
}
