// Each token's experts and their shares. An expert's rank is the count of those that come before it.

var<workgroup> keys: array<u32, MAX_EXPERTS>;
var<workgroup> ranked: array<u32, MAX_CHOSEN>;

fn run() {
    let start = group * args.experts;
    for (var expert = thread; expert < args.experts; expert += THREADS) {
        var worth = {{ "ranking" if ranking else "logits" }}[start + expert];
        # if bias
        worth = select(sigmoid(max(worth, -87.0)) + bias[expert], worth, is_nan(worth));
        # endif
        keys[expert] = key_of(worth);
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

    let logit = logits[start + ranked[min(thread, args.choices - 1u)]];
    # if score == "sigmoid"
    let weight = sigmoid(select(max(logit, -87.0), logit, is_nan(logit)));
    #   if renormalize
    let mass = team_sum(select(0.0, weight, thread < args.choices), THREADS) + args.least_total;
    #   else
    let mass = 1.0;
    #   endif
    # else
    let top = value_of(team_max(key_of(logit), THREADS));
    let weight = exp(logit - top);
    var mass = 0.0;
    for (var at = thread; at < {{ "args.choices" if renormalize else "args.experts" }}; at += THREADS) {
        mass += exp(logits[start + {{ "ranked[at]" if renormalize else "at" }}] - top);
    }
    mass = team_sum(mass, THREADS);
    # endif
    if thread < args.choices {
        chosen[group * args.choices + thread] = ranked[thread];
        shares[group * args.choices + thread] = weight / mass {{ "* factors[ranked[thread]]" if factors }};
    }
}
