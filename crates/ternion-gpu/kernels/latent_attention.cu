// Latent attention on tensor cores. All heads share the cache, so a tile's rows may be any queries of one sequence: in prefill one head
// of TILE_TOKENS tokens, and in DECODE as many heads of one token, over one split of its context. A block of the cache is staged once,
// and serves as keys and, past its first ROTATED elements, as values. SLICES warps share 16 rows. They take the queries' steps of 16 elements in
// turns, and each has a slice of the sums.
// Defines: STAGES; ROTATED; DECODE; ALONE, if the step has one token; WARPGROUPS, if each slice is one and takes Hopper's instructions.

constexpr u32 THREADS = COPIERS, QUERY_STEPS = HEAD_DIM / 16 / SLICES;
// The blocks that are on their way. Warpgroups still sum the last one's values while they score the next.
constexpr u32 AHEAD = STAGES - 1 - WARPGROUPS;
static_assert(TILE_KEYS == BLOCK_TOKENS);

// The splits of one tile of heads.
struct alignas(8) Parts {
    u32 first, count;
};

// One head's softmax over one split, not yet divided by its total.
struct alignas(16) Part {
    float sums[VALUE_DIM], largest, total;
};

// Starts to copy one block of the cache, which is contiguous.
DEVICE void fetch_block(KeyTile to, Store store, const PrefillTile& tile, u32 block) {
#if QUANTIZED
    fetch_tile(to, store, tile, 1, block * BLOCK_TOKENS);
#else
    constexpr u32 ROWS = THREADS / 8;
    u32 row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const f16* from = store.elements + ((u64)tile.table[block] * BLOCK_TOKENS + row) * HEAD_DIM + 8 * chunk;
    UNROLL for (u32 first_row = 0; first_row < BLOCK_TOKENS; first_row += ROWS) {
        bool exists = block * BLOCK_TOKENS + first_row + row < tile.length;
        UNROLL for (u32 first = 0; first < CHUNKS; first += 8) {
            if (first + 8 <= CHUNKS || first + chunk < CHUNKS) {
                start_copy_or_zero<16>(to.at(first_row + row, chunk) + first / 8 * KeyTile::PANEL, from + first_row * HEAD_DIM + 8 * first, exists);
            }
        }
    }
#endif
}

KERNEL(THREADS) latent_attention(Batch batch, const float* absorbed, const float* rotary, const float* rotations, Store store, float* out,
                                 Parts* directory, Part* parts, u32 singles, u32 sequences, u32 heads, float scale) {
    const Shared start = AlignedShared().start;
    auto stage = [&](u32 block) { return KeyTile{start + block % STAGES * KeyTile::BYTES}; };
#if DECODE
    // The step's layout was written before it began.
    const u32 groups = div_ceil(heads, TILE_TOKENS);
    const Split split = locate_split(batch, groups);
    u32 position = batch.positions[split.token], blocks = position / BLOCK_TOKENS + 1;
    const PrefillTile tile = {split.group * TILE_TOKENS, 0, split.token, 1, position, batch.table_of(split.token), position + 1};
    const u32 each = div_ceil(blocks, greatest_of(split.count, 1)), splits = div_ceil(blocks, each);
    const u32 first_block = split.index * each, end = least_of(first_block + each, blocks), rows = least_of(heads - tile.head, TILE_TOKENS);
    const bool is_idle = split.count == 0 || first_block >= end;
    // A token that is alone changes only the last block of its cache.
    if (!ALONE || is_idle || first_block + AHEAD >= blocks) wait_for_inputs();
    if (is_idle) return;
#else
    wait_for_inputs();
    const PrefillTile tile = locate_prefill(batch, blockIdx.x, gridDim.x, singles, sequences, heads, 1);
    if (tile.tokens == 0) return;
    const u32 first_block = 0, end = div_ceil(tile.length, BLOCK_TOKENS), rows = tile.tokens;
#endif
    auto token_of = [&](u32 row) { return (u64)tile.first_token + (DECODE ? 0 : row); };
    auto query_of = [&](u32 row) { return token_of(row) * heads + tile.head + (DECODE ? row : 0); };
    auto fetch = [&](u32 block) {
        if (block < end) fetch_block(stage(block), store, tile, block);
        end_copy_group();
    };
    UNROLL for (u32 i = 0; i < AHEAD; i++) fetch(first_block + i);
#if DECODE
    if (ALONE) wait_for_inputs();
    if (split.index == 0 && threadIdx.x == 0) directory[split.token * groups + split.group] = {split.first_part, splits};
#endif

    Softmax softmax = {batch, tile, heads};
    const u32 lane = threadIdx.x % WARP, slice = own_slice();
    u32 query[QUERY_STEPS][4];
    UNROLL for (u32 i = 0; i < 4 * QUERY_STEPS; i++) {
        u32 row = least_of(softmax.upper + i % 2 * 8, rows - 1), at = 16 * (i / 4 * SLICES + slice) + i / 2 % 2 * 8 + lane % 4 * 2;
        float2 pair;
        if (i / 4 * 16 * SLICES < ROTATED && at < ROTATED) {
            const Head<false, ROTATED> head(rotary + query_of(row) * ROTATED, nullptr, 0.0f, rotations + token_of(row) * ROTATED);
            pair = {head[at], head[at + 1]};
        } else {
            pair = *(const float2*)(absorbed + query_of(row) * VALUE_DIM + at - ROTATED);
        }
        query[i / 4][i % 4] = saturate_to_f16(pair.x * (scale * LOG2_E)).bits | (u32)saturate_to_f16(pair.y * (scale * LOG2_E)).bits << 16;
    }

    auto await = [&](u32 block) {
        wait_for_copies<AHEAD - 1>();
        widen_tile(stage(block));
#if WARPGROUPS
        publish_copies();
#endif
        __syncthreads();  // This stage has arrived for everyone, and the oldest is free to be refilled.
    };
    const Shared room = start + STAGES * KeyTile::BYTES;
    const u32 first_value = (ROTATED + softmax.first_element) / 8;
    Scores scores;
    Shares shares;
    float fades[2];
#if WARPGROUPS
    const u32 of_keys = uniform(2 * slice), of_values = uniform(first_value / 8 * KeyTile::PANEL);
    auto start_scores = [&](u32 block) {
        const KeyTile keys = {uniform(stage(block).start)};
        auto part = [&](u32 d) { return uint4{query[d][0], query[d][1], query[d][2], query[d][3]}; };
        hold(query);
        begin_products();
        warpgroup_mma<f16, TILE_KEYS / 8, false>(scores, part(0), describe(keys, 0, 0) + of_keys);
        UNROLL for (u32 d = 1; d < QUERY_STEPS; d++) warpgroup_mma<f16, TILE_KEYS / 8>(scores, part(d), describe(keys, 0, 2 * SLICES * d) + of_keys);
        end_product_group();
    };
    auto start_sums = [&](u32 block) {
        const KeyTile values = {uniform(stage(block).start) + of_values};
        hold(softmax.sums), hold(shares);
        begin_products();
        UNROLL for (u32 n = 0; n < TILE_KEYS / 8; n += 2) {
            uint4 a = {shares[n][0], shares[n][1], shares[n + 1][0], shares[n + 1][1]};
            warpgroup_mma<f16, SLICE_DIM / 8, true, true>(softmax.sums, a, describe(values, 8 * n, 0));
        }
        end_product_group();
    };
    auto weigh = [&](u32 block) {
        hold(scores);
        join_slices(scores, room);
        softmax.weigh(scores, block * BLOCK_TOKENS, fades);
        hold(scores);
    };
    await(first_block);
    start_scores(first_block);
    fetch(first_block + AHEAD);
    wait_for_products<0>();
    weigh(first_block);
    softmax.advance(scores, fades, shares);
    _Pragma("unroll 1") for (u32 block = uniform(first_block) + 1, last = uniform(end); block < last; block++) {
        await(block);
        start_scores(block);
        start_sums(block - 1);
        fetch(block + AHEAD);
        wait_for_products<1>();
        weigh(block);
        wait_for_products<0>();
        hold(softmax.sums), hold(scores);
        softmax.advance<true>(scores, fades, shares);
    }
    start_sums(end - 1);
    wait_for_products<0>();
    hold(softmax.sums);
#else
    for (u32 block = first_block; block < end; block++) {
        await(block);
        fetch(block + AHEAD);
        if (softmax.warp_token >= rows || block * BLOCK_TOKENS >= tile.first_position + softmax.warp_token + 16) continue;
        UNROLL for (u32 i = 0; i < TILE_KEYS / 2; i++) scores[i / 4][i % 4] = 0.0f;
        add_scores<SLICES>(scores, query, stage(block), 2 * slice);
        if constexpr (SLICES > 1) join_slices(scores, room);
        softmax.weigh(scores, block * BLOCK_TOKENS, fades);
        softmax.advance<true>(scores, fades, shares);
        softmax.add_values(shares, stage(block), first_value);
    }
#endif

    UNROLL for (u32 half = 0; half < 2; half++) {
        u32 row = softmax.upper + 8 * half;
        float total = warp_reduce<4>(softmax.total[half], Sum()), factor = 1.0f / total;
        if (row >= rows) continue;
        float* sums = out + query_of(row) * VALUE_DIM;
#if DECODE
        if (splits > 1) {
            Part& part = parts[(split.first_part + split.index) * TILE_TOKENS + row];
            if (softmax.first_element + lane % 4 == 0) part.largest = softmax.largest[half], part.total = total;
            sums = part.sums, factor = 1.0f;
        }
#endif
        UNROLL for (u32 d = 0; d < SLICE_DIM / 8; d++) {
            *(float2*)(sums + softmax.first_element + 8 * d + lane % 4 * 2) = {softmax.sums[d][2 * half] * factor, softmax.sums[d][2 * half + 1] * factor};
        }
    }
}

#if DECODE
// Four elements of a softmax.
struct Merged {
    float largest, total;
    float4 sums;

    __device__ void add(const Merged& other) {
        float raised = fmaxf(largest, other.largest), own = exp2f(largest - raised), its = exp2f(other.largest - raised);
        largest = raised, total = total * own + other.total * its;
        sums = {sums.x * own + other.sums.x * its, sums.y * own + other.sums.y * its, sums.z * own + other.sums.z * its, sums.w * own + other.sums.w * its};
    }
};

// A block takes 32 elements of one head. Teams of eight lanes take the splits in turns, and are then summed in their order.
KERNEL(THREADS) latent_merge(const Parts* directory, const Part* parts, float* out, u32 heads) {
    constexpr u32 TEAMS = THREADS / 8, PIECES = div_ceil(VALUE_DIM, 32), AT_ONCE = 5;
    __shared__ Merged of_teams[TEAMS][8];
    u32 token = blockIdx.x / PIECES / heads, head = blockIdx.x / PIECES % heads, team = threadIdx.x / 8;
    u32 at = blockIdx.x % PIECES * 32 + threadIdx.x % 8 * 4;
    wait_for_inputs();
    const Parts own = directory[token * div_ceil(heads, TILE_TOKENS) + head / TILE_TOKENS];
    if (own.count == 1) return;
    Merged merged = {NO_SCORE};
    for (u32 first = team; first < own.count && at < VALUE_DIM; first += AT_ONCE * TEAMS) {
        Merged loaded[AT_ONCE];
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
            const Part& part = parts[(own.first + least_of(first + i * TEAMS, own.count - 1)) * TILE_TOKENS + head % TILE_TOKENS];
            loaded[i] = {part.largest, part.total, *(const float4*)(part.sums + at)};
        }
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) if (first + i * TEAMS < own.count) merged.add(loaded[i]);
    }
    of_teams[team][threadIdx.x % 8] = merged;
    __syncthreads();
    if (team > 0 || at >= VALUE_DIM) return;
    _Pragma("unroll 8") for (u32 other = 1; other < least_of(TEAMS, own.count); other++) merged.add(of_teams[other][threadIdx.x]);
    auto [x, y, z, w] = merged.sums;
    *(float4*)(out + ((u64)token * heads + head) * VALUE_DIM + at) = {x / merged.total, y / merged.total, z / merged.total, w / merged.total};
}
#endif
