// Choosing experts, and which rows a product then takes. Defines: EXPERTS, and CHOSEN, how many a token takes.
//
// Choice `token * CHOSEN + slot` stands for one of a token's experts. A product with no experts has one for each token.

// Up to a tile of choices that name the same expert.
struct alignas(16) ExpertTile { u32 expert, first, count; };

// What a launch does not use is null.
struct Routes {
    const float* logits;
    // What the experts are chosen by, which may be the logits.
    const float* ranking;
    // One for each expert, which is added to the sigmoid of that.
    const float* bias;
    // One for each expert, which multiplies its share.
    const float* factors;
    u32* chosen;
    float* shares;
    // The choices, sorted by expert, and the tiles that cover them. Spare tiles are empty.
    u32* order;
    // Where each choice is in that order.
    u32* places;
    ExpertTile* tiles;
    u32 renormalize;
    // Otherwise the shares are those of a softmax.
    u32 is_sigmoid;
};

// What joins a token's products. Each may be null.
struct Addends {
    const float* residual;
    const float* shared;
    const float* shared_gate;

    __device__ float at(u64 token, u32 width, u32 col) const {
        float sum = residual ? residual[token * width + col] : 0.0f;
        if (shared) sum += shared[token * width + col] * (shared_gate ? activate<Sigmoid>(shared_gate[token]) : 1.0f);
        return sum;
    }
};

// Only each expert's last tile can be short of full.
DEVICE u64 most_tiles(u64 choices, u32 tile) { return choices / tile + (choices < EXPERTS ? choices : EXPERTS); }

// Lane s gets the token's expert in slot s, for the first `slots`. The whole warp takes part.
DEVICE u32 choose_experts(const Routes& routes, u64 token, u32 slots) {
    constexpr u32 PER_LANE = div_ceil(EXPERTS, WARP);
    u32 lane = threadIdx.x % WARP, mine = 0;
    // Zero is below the key of any logit, and marks an expert that is taken or does not exist.
    u32 keys[PER_LANE];
    float ranks[PER_LANE];
    UNROLL for (u32 i = 0; i < PER_LANE; i++) ranks[i] = routes.ranking[token * EXPERTS + least_of(i * WARP + lane, EXPERTS - 1)];
    if (routes.bias) UNROLL for (u32 i = 0; i < PER_LANE; i++) ranks[i] = activate<Sigmoid>(ranks[i]) + routes.bias[least_of(i * WARP + lane, EXPERTS - 1)];
    UNROLL for (u32 i = 0; i < PER_LANE; i++) keys[i] = i * WARP + lane < EXPERTS ? key_of(ranks[i] != ranks[i] ? -MINUS_INFINITY : ranks[i]) : 0;
    _Pragma("unroll 1") for (u32 slot = 0; slot < slots; slot++) {
        u32 best = 0, at = 0;
        UNROLL for (u32 i = 0; i < PER_LANE; i++) if (keys[i] > best) best = keys[i], at = i * WARP + lane;
        u32 top = warp_max(best), expert = ~warp_max(best == top ? ~at : 0);
        UNROLL for (u32 i = 0; i < PER_LANE; i++) if (i * WARP + lane == expert) keys[i] = 0;
        if (lane == slot) mine = expert;
    }
    return mine;
}

// Every lane gets the expert of one choice.
DEVICE u32 choose_expert(const Routes& routes, u32 choice) {
    u32 slot = choice % CHOSEN, expert = choose_experts(routes, choice / CHOSEN, slot + 1);
    return warp_max(threadIdx.x % WARP == slot ? expert : 0);
}

// Writes a token's experts and their shares. The whole warp takes part.
DEVICE void store_route(const Routes& routes, u64 token) {
    u32 lane = threadIdx.x % WARP, expert = choose_experts(routes, token, CHOSEN);
    const float* logits = routes.logits + token * EXPERTS;
    float logit = lane < CHOSEN ? logits[expert] : MINUS_INFINITY, largest = warp_reduce(logit, Max());
    float weight = routes.is_sigmoid ? activate<Sigmoid>(logit) : expf(logit - largest), total = routes.renormalize ? weight : 0.0f;
    bool is_over_all = !routes.renormalize && !routes.is_sigmoid;
    for (u32 other = lane; other < EXPERTS && is_over_all; other += WARP) total += expf(logits[other] - largest);
    total = warp_reduce(total, Sum());
    // This is `Routing::LEAST_TOTAL`.
    if (routes.is_sigmoid) total = routes.renormalize ? total + 1e-20f : 1.0f;
    if (lane >= CHOSEN) return;
    routes.chosen[token * CHOSEN + lane] = expert;
    routes.shares[token * CHOSEN + lane] = weight / total * (routes.factors ? routes.factors[expert] : 1.0f);
}
