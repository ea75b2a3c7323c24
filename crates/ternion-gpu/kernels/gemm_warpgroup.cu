// Many tokens times weights of any layout, on Hopper's instructions, after `prepare_input`.
//
// One warp has the copy engine fill a ring of STAGES, and runs on into the next tile while the others finish the last.
// The blocks of a cluster each copy a part of the tokens to all. Defines: STAGES; RESIDENT, the blocks on a multiprocessor;
// REGISTERS, those of a thread that multiplies if the copying warp is to give up its own, or else zero; NARROWEST, the
// fewest fragments of tokens that an expert's tile is cut down to; GROUP_PARTS, the parts that are unpacked at once.

static_assert(ROW_WARPS % 4 == 0 && TOKEN_WARPS == 1);

// Registers change hands only between whole warpgroups.
constexpr u32 THREADS = (TILE_WARPS + (REGISTERS > 0 ? 4 : 1)) * WARP;
constexpr u32 BOX_ROWS = INTERLEAVED ? 8 : TILE_ROWS, BOX_TOKENS = TILE_TOKENS / CLUSTER;

struct Maps {
    TensorMap tokens;
    TensorMap codes[4];
    TensorMap scalings[4];
};

typedef Ring<STAGES, STAGE_BYTES> Stages;

// The boxes of one tile.
struct Boxes {
    const Maps& maps;
    u32 segment, row, token;

    __device__ void copy_weights(const Stages& ring, u32 step) const {
        ring.filled().arrive_and_expect(USED_BYTES);
        UNROLL for (u32 box = 0; box < SLOTS / BOX_ROWS; box++) {
            u32 slot = box * BOX_ROWS, map = segment + box % MATRICES, first = row + box / MATRICES * BOX_ROWS;
            start_box_copy(ring.stage() + WEIGHTS_AT + slot * SLOT_BYTES, maps.codes[map], step * SLOT_BYTES, first, ring.filled());
            if (SLOT_SCALING_BYTES == 0) continue;
            Shared to = ring.stage() + SCALINGS_AT + slot * SLOT_SCALING_BYTES;
            start_box_copy(to, maps.scalings[map], step * STEP_SCALING_BYTES / 16 * 16, first, ring.filled());
        }
    }

    __device__ void copy_tokens(const Stages& ring, u32 step) const {
        u32 mine = blockIdx.x % CLUSTER * BOX_TOKENS;
        UNROLL for (u32 panel = 0; panel < TOKEN_CHUNKS / 8; panel++) {
            Shared to = ring.stage() + panel * TokenPanels::PANEL + mine * TokenPanels::ROW;
            start_box_copy<CLUSTER>(to, maps.tokens, (step * TOKEN_CHUNKS + 8 * panel) * 16, token + mine, ring.filled());
        }
    }
};

// So that the stores do not wait for memory, it comes so many steps before them. Those of integers are over sooner.
constexpr u32 RESIDUAL_LEAD = TERNARY ? 8 : 4;

DEVICE void prefetch_residuals(const Tile& tile, const TokenTile& these) {
    constexpr u32 LINES = TILE_ROWS / 32;
    _Pragma("unroll 1") for (u32 line = threadIdx.x % WARP; line < these.count * LINES; line += WARP) {
        u32 row = tile.first_row + line % LINES * 32;
        if (row < tile.rows) prefetch(tile.addends.residual + (u64)(these.first + line / LINES) * tile.rows + row);
    }
}

DEVICE void copy_tiles(const Product& product, const Maps& maps, Schedule schedule, Stages ring) {
    if (ROUTING != Unrouted) wait_for_inputs();
    bool is_early = ROUTING == Unrouted;
    for (Work work = schedule.next(), next; work.exists(); work = next) {
        next = schedule.next();
        const Tile tile = locate<TILE_ROWS>(product, work.row_tile);
        const Boxes boxes = {maps, tile.segment, work.tokens.expert * tile.rows + tile.first_row, work.tokens.first};
        u32 step = work.first_step;
        if (is_early) {
            // The first stages get their weights while the tokens are still being prepared.
            u32 end = least_of(work.end_step, step + STAGES);
            Stages ahead = ring;
            _Pragma("unroll 1") for (u32 early = step; early < end; early++, ahead.advance()) if (is_elected()) boxes.copy_weights(ahead, early);
            wait_for_inputs();
            _Pragma("unroll 1") for (; step < end; step++, ring.advance()) if (is_elected()) boxes.copy_tokens(ring, step);
            is_early = false;
        }
        _Pragma("unroll 1") for (; step < work.end_step; step++, ring.advance()) {
            ring.wait_until_emptied();
            if (is_elected()) boxes.copy_weights(ring, step), boxes.copy_tokens(ring, step);
            if (FINISH == Residual && work.is_whole() && step + RESIDUAL_LEAD == STEPS) prefetch_residuals(tile, work.tokens);
        }
    }
}

// Starts the products of a stage whose weights need no unpacking, for one fragment of rows.
template <u32 FRAGMENTS, bool ADDS> DEVICE void start_direct(Total (*sums)[4], Shared stage, u32 first_slot, u32 fragment, u32 chunk) {
    if constexpr (DIRECT) {
        Swizzled<SLOTS, 8> weights = {stage + WEIGHTS_AT + first_slot * SLOT_BYTES};
        u64 a = describe(weights, slot_of_octet(0, fragment), chunk, slot_of_octet(0, ROW_FRAGMENTS));
        warpgroup_mma<NARROW, FRAGMENTS, ADDS>(sums, a, describe(TokenPanels{stage}, 0, chunk));
    }
}

// One step of f32 weights. The small products go first, so that fewer sums are rounded at full size.
template <u32 FRAGMENTS> DEVICE void multiply_halves(Total (&sums)[ROW_FRAGMENTS][FRAGMENTS][4], Shared stage, const Place& place, u32 step) {
    SpanWeights<false> weights;
    weights.load(stage, place, step, 0);
    UNROLL for (u32 i = 0; i < ROW_FRAGMENTS; i++) {
        Operands a[2] = {weights.part(i, 0), weights.part(i, 1)};
        UNROLL for (Operands& part : a) hold(part.first), hold(part.second);
        auto tokens = [&](u32 chunk) { return describe(TokenPanels{stage}, 0, chunk); };
        Total of_step[FRAGMENTS][4];
        begin_products();
        warpgroup_mma<NARROW, FRAGMENTS, false>(of_step, a[0].second, tokens(0));
        warpgroup_mma<NARROW, FRAGMENTS>(of_step, a[1].second, tokens(4));
        UNROLL for (u32 n = 0; n < 4; n++) warpgroup_mma<NARROW, FRAGMENTS>(of_step, a[n % 2].first, tokens(n % 2 * 4 + (n < 2 ? 2 : 0)));
        end_product_group();
        wait_for_products<0>();
        hold(of_step);
        add_scaled<FRAGMENTS>(sums[i], of_step, 1.0f, 1.0f);
    }
}

// The steps of one tile, for its first FRAGMENTS fragments of tokens.
template <u32 FRAGMENTS, class Finish> DEVICE void multiply_steps(const Work& work, Stages& ring, Finish finish) {
    // An expert's tile is often far from full.
    if constexpr (ROUTING == Grouped && FRAGMENTS > NARROWEST) {
        constexpr u32 FEWER = FRAGMENTS > 16 ? FRAGMENTS - 8 : FRAGMENTS / 2;
        if (work.tokens.count <= 8 * FEWER) return multiply_steps<FEWER>(work, ring, finish);
    }
    const Place place;
    const u32 first_slot = slot_of_octet(row_warp() / 4 * 4, 0);
    Barrier previous = ring.emptied();
    Total sums[ROW_FRAGMENTS][FRAGMENTS][4] = {};
    hold(sums);
    _Pragma("unroll 1") for (u32 step = work.first_step; step < work.end_step; step++, ring.advance()) {
        ring.wait_until_filled();
        const Shared stage = uniform(ring.stage());
        if constexpr (SCALES_SUMS) {
            UNROLL for (u32 i = 0; i < ROW_FRAGMENTS; i++) {
                Total of_step[FRAGMENTS][4];
                float upper = place.block_scale(stage, i, step), lower = place.block_scale(stage, ROW_FRAGMENTS + i, step);
                begin_products();
                start_direct<FRAGMENTS, false>(of_step, stage, first_slot, i, 0);
                UNROLL for (u32 chunk = 2; chunk < 8; chunk += 2) start_direct<FRAGMENTS, true>(of_step, stage, first_slot, i, chunk);
                end_product_group();
                wait_for_products<0>();
                hold(of_step);
                add_scaled<FRAGMENTS>(sums[i], of_step, upper, lower);
            }
            ring.emptied().arrive_as_warp<CLUSTER>();
        } else if constexpr (IN_HALVES) {
            multiply_halves<FRAGMENTS>(sums, stage, place, step);
            ring.emptied().arrive_as_warp<CLUSTER>();
        } else if constexpr (DIRECT) {
            // The last step's products run on until this one's are queued behind them.
            begin_products();
            UNROLL for (u32 n = 0; n < 4 * ROW_FRAGMENTS; n++) start_direct<FRAGMENTS, true>(sums[n % ROW_FRAGMENTS], stage, first_slot, n % ROW_FRAGMENTS, n / ROW_FRAGMENTS * 2);
            end_product_group();
            wait_for_products<1>();
            previous.arrive_as_warp<CLUSTER>(step > work.first_step);
            previous = ring.emptied();
        } else {
            UNROLL for (u32 span = 0; span < DEPTH; span++) {
                SpanWeights<false> weights;
                weights.load(stage, place, step, span);
                UNROLL for (u32 first = 0; first < PARTS; first += GROUP_PARTS) {
                    Operands a[GROUP_PARTS * ROW_FRAGMENTS];
                    UNROLL for (u32 n = 0; n < GROUP_PARTS * ROW_FRAGMENTS; n++) {
                        a[n] = weights.part(n % ROW_FRAGMENTS, first + n / ROW_FRAGMENTS);
                        hold(a[n].first), hold(a[n].second);
                    }
                    begin_products();
                    UNROLL for (u32 n = 0; n < GROUP_PARTS * ROW_FRAGMENTS; n++) {
                        u32 chunk = 4 * (span * PARTS + first + n / ROW_FRAGMENTS);
                        warpgroup_mma<NARROW, FRAGMENTS>(sums[n % ROW_FRAGMENTS], a[n].first, describe(TokenPanels{stage}, 0, chunk));
                        warpgroup_mma<NARROW, FRAGMENTS>(sums[n % ROW_FRAGMENTS], a[n].second, describe(TokenPanels{stage}, 0, chunk + 2));
                    }
                    end_product_group();
                    wait_for_products<1>();
                }
            }
            // The compiler keeps operands in registers from being overwritten only until the end of a loop's body.
            wait_for_products<0>();
            ring.emptied().arrive_as_warp<CLUSTER>();
        }
    }
    wait_for_products<0>();
    hold(sums);
    if (DIRECT && !SCALES_SUMS) previous.arrive_as_warp<CLUSTER>();
    finish(sums);
}

DEVICE void multiply_tiles(const Product& product, Schedule schedule, Stages ring, const Prepared* prepared, Sharing sharing) {
    wait_for_inputs();
    for (Work work = schedule.next(); work.exists(); work = schedule.next()) {
        multiply_steps<TOKEN_FRAGMENTS>(work, ring, [&](auto& sums) { finish_tile(sums, product, work, schedule, prepared, sharing); });
    }
}

#define BOUNDS THREADS, RESIDENT
#if CLUSTER > 1
#define CLUSTERED __cluster_dims__(CLUSTER, 1, 1)
#else
#define CLUSTERED
#endif

KERNEL(BOUNDS) CLUSTERED gemm_warpgroup(const __grid_constant__ Maps maps, const __grid_constant__ Product product,
                                        const Prepared* prepared, Sharing sharing, u32 tokens, u32 row_tiles, u32 sharers) {
    Stages ring = {AlignedShared().start};
    u32 warp = warp_index();
    if (warp == 0) {
        ring.init(1, CLUSTER * TILE_WARPS);
        publish_barriers();
    }
    if (threadIdx.x == TILE_WARPS * WARP) prefetch_map(maps.tokens);
    if (CLUSTER > 1) sync_cluster();
    else __syncthreads();

    if (warp >= TILE_WARPS) {
        if constexpr (REGISTERS > 0) keep_registers<40>();
        if (warp == TILE_WARPS) copy_tiles(product, maps, {product.routes, tokens, row_tiles, sharers}, ring);
        // The other blocks may still arrive at this one's barriers.
        if (CLUSTER > 1) leave_cluster(false);
    } else {
        if constexpr (REGISTERS > 0) take_registers<REGISTERS>();
        multiply_tiles(product, {product.routes, tokens, row_tiles, sharers}, ring, prepared, sharing);
        if (CLUSTER > 1) leave_cluster(false);
    }
}
