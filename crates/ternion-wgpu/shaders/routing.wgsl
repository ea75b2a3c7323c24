// A token's experts and their shares, by a whole workgroup. An expert's rank is the count of those that come before it.
// Few need counting: the experts are dealt into `MAX_CHOSEN` hands, and a *contender* is beaten by the best of too few.

const HAND_LANES = THREADS / MAX_CHOSEN;
const OWN_EXPERTS = (MOST_EXPERTS + THREADS - 1u) / THREADS;

var<workgroup> best_of_hands: array<u32, MAX_CHOSEN>;
var<workgroup> contender_count: atomic<u32>;
// A key and its expert, in no order.
var<workgroup> contenders: array<vec2u, MOST_EXPERTS>;
var<workgroup> ranked: array<u32, MAX_CHOSEN>;

fn own_expert(turn: u32) -> u32 { return turn * THREADS + thread % HAND_LANES * MAX_CHOSEN + thread / HAND_LANES; }

// Zero past the last.
fn expert_key(token: u32, expert: u32) -> u32 {
    let at = min(expert, args.all_experts - 1u);
    var worth = {{ "ranking" if ranking else "logits" }}[token * args.all_experts + at];
    # if ranking_bias
    worth = select(sigmoid(max(worth, -87.0)) + ranking_bias[at], worth, is_nan(worth));
    # endif
    return select(0u, key_of(worth), expert == at);
}

// Fills `ranked`.
fn rank_experts(token: u32) {
    var keys: array<u32, OWN_EXPERTS>;
    var best = 0u;
    for (var turn = 0u; turn < OWN_EXPERTS; turn++) {
        keys[turn] = expert_key(token, own_expert(turn));
        best = max(best, keys[turn]);
    }
    best = team_max(best, HAND_LANES);
    if thread % HAND_LANES == 0u {
        best_of_hands[thread / HAND_LANES] = best;
        atomicStore(&contender_count, 0u);
    }
    workgroupBarrier();
    for (var turn = 0u; turn < OWN_EXPERTS && keys[turn] > 0u; turn++) {
        var beaten = 0u;
        for (var hand = 0u; hand < MAX_CHOSEN; hand++) {
            beaten += u32(best_of_hands[hand] > keys[turn]);
        }
        if beaten < args.choices {
            contenders[atomicAdd(&contender_count, 1u)] = vec2u(keys[turn], own_expert(turn));
        }
    }
    workgroupBarrier();
    let count = atomicLoad(&contender_count);
    for (var at = thread; at < count; at += THREADS) {
        let own = contenders[at];
        var rank = 0u;
        for (var index = 0u; index < count; index++) {
            let other = contenders[index];
            rank += u32(other.x > own.x) | u32(other.x == own.x) & u32(other.y < own.y);
        }
        if rank < args.choices {
            ranked[rank] = own.y;
        }
    }
    workgroupBarrier();
}

// Stores what is `ranked`, with its shares.
fn store_routing(token: u32) {
    let start = token * args.all_experts;
    let logit = logits[start + ranked[min(thread, args.choices - 1u)]];
    # if score == "sigmoid"
    let weight = sigmoid(select(max(logit, -87.0), logit, is_nan(logit)));
    #   if renormalize
    let mass = team_sum(select(0.0, weight, thread < args.choices), MAX_CHOSEN) + args.least_total;
    #   else
    let mass = 1.0;
    #   endif
    # elif renormalize
    let weight = exp(logit - value_of(team_max(key_of(logit), MAX_CHOSEN)));
    let mass = team_sum(select(0.0, weight, thread < args.choices), MAX_CHOSEN);
    # else
    let top = value_of(team_max(key_of(logit), THREADS));
    let weight = exp(logit - top);
    var mass = 0.0;
    for (var at = thread; at < args.all_experts; at += THREADS) {
        mass += exp(logits[start + at] - top);
    }
    mass = team_sum(mass, THREADS);
    # endif
    if thread < args.choices {
        chosen[token * args.choices + thread] = ranked[thread];
        shares[token * args.choices + thread] = weight / mass {{ "* share_factors[ranked[thread]]" if share_factors }};
    }
}
