// What a mixture of experts needs besides its products.

constexpr u32 THREADS = 256, WARPS = THREADS / WARP;

// A warp takes a token.
KERNEL(THREADS) route(Routes routes, u32 tokens) {
    wait_for_inputs();
    for (u64 token = blockIdx.x * WARPS + threadIdx.x / WARP; token < tokens; token += gridDim.x * WARPS) store_route(routes, token);
}

// A block takes an expert, and counts everyone's choices to learn where its own go, so no block waits for another.
// The order within an expert depends on timing, and no result depends on it.
KERNEL(THREADS) group_by_expert(Routes routes, u32 tokens, u32 tile) {
    __shared__ u32 counts[EXPERTS], placed;
    u32 expert = blockIdx.x, choices = tokens * CHOSEN;
    for (u32 other = threadIdx.x; other < EXPERTS; other += THREADS) counts[other] = 0;
    if (threadIdx.x == 0) placed = 0;
    wait_for_inputs();
    __syncthreads();
    _Pragma("unroll 4") for (u32 choice = threadIdx.x; choice < choices; choice += THREADS) atomicAdd(&counts[routes.chosen[choice]], 1u);
    __syncthreads();

    u32 first = 0, first_tile = 0, count = counts[expert];
    for (u32 other = threadIdx.x % WARP; other < expert; other += WARP) {
        first += counts[other];
        first_tile += div_ceil(counts[other], tile);
    }
    first = warp_sum(first), first_tile = warp_sum(first_tile);
    _Pragma("unroll 4") for (u32 choice = threadIdx.x; choice < choices; choice += THREADS) {
        if (routes.chosen[choice] != expert) continue;
        u32 place = first + atomicAdd(&placed, 1u);
        routes.order[place] = choice, routes.places[choice] = place;
    }
    // The last expert also empties the spare tiles.
    u32 tiles = expert == EXPERTS - 1 ? most_tiles(choices, tile) - first_tile : div_ceil(count, tile);
    for (u32 index = threadIdx.x; index < tiles; index += THREADS) {
        u32 done = least_of(index * tile, count);
        routes.tiles[first_tile + index] = {expert, first + done, least_of(tile, count - done)};
    }
}

KERNEL(THREADS) weighted_sum(Addends addends, const float* x, const float* shares, float* out, u32 tokens, u32 width) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)tokens * width) {
        u64 token = at / width;
        u32 col = at % width;
        float sum = 0.0f;
        UNROLL for (u32 slot = 0; slot < CHOSEN; slot++) {
            sum += shares[token * CHOSEN + slot] * x[(token * CHOSEN + slot) * width + col];
        }
        out[at] = sum + addends.at(token, width, col);
    }
}

KERNEL(THREADS) add_expert_bias(const float* x, const float* biases, const u32* chosen, float* out, u32 tokens, u32 width) {
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)tokens * CHOSEN * width) out[at] = x[at] + biases[(u64)chosen[at / width] * width + at % width];
}

// A thread takes a score, and counts the groups that are better than its own.
KERNEL(THREADS) keep_groups(const float* x, float* out, u32 tokens, u32 groups, u32 kept, u32 sums_best_two) {
    wait_for_inputs();
    u32 size = EXPERTS / groups;
    FOR_EACH_ELEMENT(at, (u64)tokens * EXPERTS) {
        const float* scores = x + at / EXPERTS * EXPERTS;
        auto worth = [&](u32 group) {
            float best = MINUS_INFINITY, second = MINUS_INFINITY;
            for (u32 expert = group * size; expert < (group + 1) * size; expert++) {
                second = fmaxf(second, scores[expert] > best ? best : scores[expert]);
                best = fmaxf(best, scores[expert]);
            }
            return sums_best_two ? best + second : best;
        };
        u32 group = (u32)(at % EXPERTS) / size, better = 0;
        float own = worth(group);
        for (u32 other = 0; other < groups; other++) {
            float its = worth(other);
            better += its > own || (its == own && other < group);
        }
        out[at] = better < kept || x[at] != x[at] ? x[at] : MINUS_INFINITY;
    }
}
