// Prefill attention on Hopper's instructions. HEAD_DIM is 64, 80 or 128.
//
// Blocks stay, and draw tiles until none is left. One warpgroup fetches keys and values into a ring of STAGES, and runs on
// into the next tile. The other two take turns on the tensor cores, so that one takes its softmax while the other
// multiplies. Each also multiplies the values of one step while it takes the softmax of the next.

constexpr u32 MULTIPLIERS = TILE_TOKENS / 16 * WARP, THREADS = MULTIPLIERS + COPIERS;
// The stages that are still on their way when a copier hands one over.
constexpr u32 LAGGING = 2;
static_assert(MULTIPLIERS == 256 && COPIERS == 128 && STAGES >= LAGGING + 4);

// A step's keys, and then its values.
typedef Ring<STAGES, KeyTile::BYTES> Stages;

// The block's present tile and its next. One with no tokens is the last.
struct Tiles : Ring<2, 0> {
    __device__ PrefillTile& tile() const {
        __shared__ PrefillTile tiles[2];
        return tiles[index];
    }
};

DEVICE u32 first_step(const PrefillTile& tile) { return oldest_seen(tile.first_position) / TILE_KEYS; }
DEVICE u32 end_step(const PrefillTile& tile) { return div_ceil(tile.length, TILE_KEYS); }

DEVICE void fetch_steps(const PrefillTile& tile, Store keys, Store values, u32 kv_heads, Stages& ring) {
    Stages arriving = ring;
    u32 first = 2 * first_step(tile), end = 2 * end_step(tile);
    _Pragma("unroll 1") for (u32 half = first; half < end + LAGGING; half++) {
        if (half < end) {
            ring.wait_until_emptied();
            Store store = {half % 2 ? values.elements : keys.elements, half % 2 ? values.scales : keys.scales};
            fetch_tile({ring.stage()}, store, tile, kv_heads, half / 2 * TILE_KEYS);
            ring.advance();
        }
        end_copy_group();
        if (half < first + LAGGING) continue;
        wait_for_copies<LAGGING>();
        widen_tile({arriving.stage()});
        publish_copies();
        __syncwarp();
        arriving.filled().arrive_as_warp<1>();
        arriving.advance();
    }
}

// The warpgroups start their products in turn. Barrier zero is the block's.
DEVICE void take_turn() { asm volatile("bar.sync %0, 256;" :: "r"(1 + threadIdx.x / 128) : "memory"); }
DEVICE void pass_turn() { asm volatile("bar.arrive %0, 256;" :: "r"(2 - threadIdx.x / 128) : "memory"); }

DEVICE void attend(Softmax& softmax, const float* q, float scale, Stages& ring) {
    u32 query[HEAD_DIM / 16][4];
    softmax.load_queries(query, q, scale);
    Scores scores;
    Shares shares;
    float fades[2];
    auto next_stage = [&] {
        Stages stage = ring;
        ring.advance();
        stage.wait_until_filled();
        return stage;
    };
    auto start_scores = [&](const Stages& stage) {
        const KeyTile keys = {uniform(stage.stage())};
        auto part = [&](u32 d) { return uint4{query[d][0], query[d][1], query[d][2], query[d][3]}; };
        hold(query);
        begin_products();
        warpgroup_mma<f16, TILE_KEYS / 8, false>(scores, part(0), describe(keys, 0, 0));
        UNROLL for (u32 d = 1; d < HEAD_DIM / 16; d++) warpgroup_mma<f16, TILE_KEYS / 8>(scores, part(d), describe(keys, 0, 2 * d));
        end_product_group();
    };
    auto start_sums = [&](KeyTile values) {
        hold(softmax.sums), hold(shares);
        begin_products();
        UNROLL for (u32 n = 0; n < TILE_KEYS / 8; n += 2) {
            uint4 a = {shares[n][0], shares[n][1], shares[n + 1][0], shares[n + 1][1]};
            warpgroup_mma<f16, HEAD_DIM / 8, true, true>(softmax.sums, a, describe(values, 8 * n, 0));
        }
        end_product_group();
    };

    u32 step = uniform(first_step(softmax.tile)), end = uniform(end_step(softmax.tile));
    const Stages first = next_stage();
    take_turn();
    start_scores(first);
    pass_turn();
    wait_for_products<0>();
    hold(scores);
    first.emptied().arrive_as_warp<1>();
    softmax.weigh(scores, step * TILE_KEYS, fades);
    softmax.advance(scores, fades, shares);
    _Pragma("unroll 1") for (step++; step < end; step++) {
        const Stages values = next_stage(), keys = next_stage();
        const KeyTile of_values = {uniform(values.stage())};
        take_turn();
        start_scores(keys);
        start_sums(of_values);
        pass_turn();
        wait_for_products<1>();
        hold(scores);
        keys.emptied().arrive_as_warp<1>();
        softmax.weigh(scores, step * TILE_KEYS, fades);
        hold(scores);
        wait_for_products<0>();
        hold(softmax.sums), hold(scores);
        values.emptied().arrive_as_warp<1>();
        softmax.advance(scores, fades, shares);
    }
    const Stages last = next_stage();
    start_sums({uniform(last.stage())});
    wait_for_products<0>();
    hold(softmax.sums);
    last.emptied().arrive_as_warp<1>();
}

#define BOUNDS THREADS, 1

// `drawn` is back at zero once every block has drawn one more than there are.
KERNEL(BOUNDS) attention_warpgroup(Batch batch, const float* q, Store keys, Store values, const float* sinks, OUTPUT* out, u32* drawn,
                                   u32 count, u32 singles, u32 sequences, u32 heads, u32 kv_heads, float scale) {
    Stages ring = {AlignedShared().start};
    Tiles tiles = {{ring.barrier(2 * STAGES).at}};
    ring.init(COPIERS / WARP, MULTIPLIERS / WARP), tiles.init(1, THREADS);
    __syncthreads();
    wait_for_inputs();

    if (warp_index() >= MULTIPLIERS / WARP) {
        keep_registers<56>();
        for (;; tiles.advance()) {
            if (threadIdx.x == MULTIPLIERS) {
                PrefillTile tile = {};
                for (u32 index; tile.tokens == 0 && (index = atomicInc(drawn, count + gridDim.x - 1)) < count;) {
                    tile = locate_prefill(batch, index, count, singles, sequences, heads, kv_heads);
                }
                tiles.wait_until_emptied();
                tiles.tile() = tile;
                tiles.filled().arrive_as_warp<1>();
            }
            tiles.wait_until_filled();
            const PrefillTile tile = tiles.tile();
            tiles.emptied().arrive();
            if (tile.tokens == 0) return;
            if (u32 token = threadIdx.x % COPIERS; token < tile.tokens) {
                UNROLL for (u32 at = 0; at < HEAD_DIM; at += 32) prefetch(q + ((u64)(tile.first_token + token) * heads + tile.head) * HEAD_DIM + at);
            }
            fetch_steps(tile, keys, values, kv_heads, ring);
        }
    } else {
        take_registers<224>();
        if (threadIdx.x >= 128) pass_turn();
        for (;; tiles.advance()) {
            tiles.wait_until_filled();
            if (uniform(tiles.tile().tokens) == 0) break;
            Softmax softmax = {batch, tiles.tile(), heads};
            attend(softmax, q, scale, ring);
            softmax.store(out, sinks);
            tiles.emptied().arrive();
        }
        // The other warpgroup has passed once more than this one has taken.
        if (threadIdx.x < 128) take_turn();
    }
}
