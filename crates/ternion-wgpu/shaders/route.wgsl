// Each token's experts and their shares. An expert's rank is the count of those that come before it.

var<workgroup> keys: array<u32, MAX_EXPERTS>;
var<workgroup> ranked: array<u32, MAX_CHOSEN>;

fn run() {
    let start = group * args.experts;
    for (var expert = thread; expert < args.experts; expert += THREADS) {
        keys[expert] = key_of(logits[start + expert]);
    }
    workgroupBarrier();
    for (var expert = thread; expert < args.experts; expert += THREADS) {
        let key = keys[expert];
        var rank = 0u;
        for (var other = 0u; other < args.experts; other++) {
            rank += u32(keys[other] > key || keys[other] == key && other < expert);
        }
        if rank < args.choices {
            ranked[rank] = expert;
        }
    }
    workgroupBarrier();

    let top = value_of(keys[ranked[0]]);
    var mass = 0.0;
    for (var at = thread; at < {{ "args.choices" if renormalize else "args.experts" }}; at += THREADS) {
        mass += exp(value_of(keys[{{ "ranked[at]" if renormalize else "at" }}]) - top);
    }
    mass = team_sum(mass, THREADS);
    if thread < args.choices {
        chosen[group * args.choices + thread] = ranked[thread];
        shares[group * args.choices + thread] = exp(value_of(keys[ranked[thread]]) - top) / mass;
    }
}
