// Joins the stretches of `split_attention.wgsl`. A team of `LANES` takes a quad of one head of one token, and each of its
// threads so few stretches that all of their loads overlap.

const OWN = STRETCHES / LANES;

fn run() {
    let quads = args.head_dim / 4u;
    let at = min(group * (THREADS / LANES) + thread / LANES, args.tokens * args.heads * quads - 1u);
    let row = at / quads;
    var sums: array<vec4f, OWN>;
    // The top score, and the mass.
    var ends: array<vec2f, OWN>;
    var highest = 0u;
    # for turn in range(STRETCHES // LANES)
    {
        let start = (row * args.splits + min({{ turn }}u * LANES + thread % LANES, args.splits - 1u)) * (quads + 1u);
        sums[{{ turn }}] = stretches[start + at % quads];
        ends[{{ turn }}] = stretches[start + quads].xy;
        highest = max(highest, key_of(ends[{{ turn }}].x));
    }
    # endfor
    let top = value_of(team_max(highest, LANES));
    var sum = vec4f();
    var mass = 0.0;
    for (var turn = 0u; turn < OWN; turn++) {
        let kept = select(0.0, exp(ends[turn].x - top), turn * LANES + thread % LANES < args.splits);
        sum += kept * sums[turn];
        mass += kept * ends[turn].y;
    }
    let sink = {{ "exp(min(sinks[row % args.heads] - top, 80.0))" if sinks else "0.0" }};
    let joined = team_sums(sum, LANES) / (team_sum(mass, LANES) + sink);
    if thread % LANES == 0u && group * (THREADS / LANES) + thread / LANES == at {
        out[at] = joined;
    }
}
