// How a warp's sums leave a product on tensor cores: straight from its registers, and with no barrier, so that other
// warps go on multiplying. Defines: PREPARED, if the inputs come from `prepare_input`; SORTED, if that has put them in the
// order of the experts; RAGGED, if a matrix may end among a warp's rows.

struct alignas(16) FourTotals { Total at[4]; };

// Where the workers that share a tile leave their sums.
struct Sharing {
    FourTotals* partials;
    u32* arrivals;
};

// Leaves the sums of a shared tile in the warp that finishes last, and tells whether this is the one. They are added in
// the order of the steps, so the result does not depend on timing.
DEVICE bool join_shares(Sums& sums, const Work& work, const Schedule& schedule, Sharing sharing) {
    constexpr u32 QUADS = ROW_FRAGMENTS * TOKEN_FRAGMENTS, LOADS = least_of(QUADS, 8);
    u32 warp = blockIdx.x % CLUSTER * TILE_WARPS + warp_index(), lane = threadIdx.x % WARP;
    u32 first = schedule.sharer_of(work.shared_tile * STEPS), last = schedule.sharer_of((work.shared_tile + 1) * STEPS - 1);
    // From one piece of work to the next the sharer or the tile goes up, so their sum tells the pieces apart.
    auto part_of = [&](u32 sharer) { return sharing.partials + ((sharer + work.shared_tile) * CLUSTER * TILE_WARPS + warp) * QUADS * WARP + lane; };
    auto sum = [&](u32 quad) -> Total(&)[4] { return sums[quad % ROW_FRAGMENTS][quad / ROW_FRAGMENTS]; };
    auto has_tokens = [&](u32 quad) { return warp_token() + quad / ROW_FRAGMENTS * 8 < work.tokens.count; };

    FourTotals* mine = part_of(schedule.worker());
    UNROLL for (u32 quad = 0; quad < QUADS; quad++) {
        if (has_tokens(quad / LOADS * LOADS)) mine[quad * WARP] = {{sum(quad)[0], sum(quad)[1], sum(quad)[2], sum(quad)[3]}};
    }
    __syncwarp();  // The warp's part is written, and its arrival publishes all of it.
    u32 earlier = lane == 0 ? count_arrival(sharing.arrivals + work.shared_tile * CLUSTER * TILE_WARPS + warp, last - first) : 0;
    __syncwarp();
    if (uniform(earlier) != last - first) return false;

    // The first two parts may be added in either order, so a warp that has one of them goes on from its own.
    bool goes_on = schedule.worker() <= first + 1;
    UNROLL for (u32 at = 0; at < 4 * QUADS; at++) sum(at / 4)[at % 4] = goes_on ? sum(at / 4)[at % 4] : 0;
    u32 others = last - first + !goes_on;
    auto other = [&](u32 n) { return first + n + (goes_on && first + n >= schedule.worker()); };
    // With few sums, several parts are loaded before any is used.
    constexpr u32 TOGETHER = greatest_of((WARPGROUPS && RESIDENT == 1 ? 16 : 8) / QUADS, 1);
    _Pragma("unroll 1") for (u32 done = 0; done < others; done += TOGETHER) {
        UNROLL for (u32 start = 0; start < QUADS; start += LOADS) {
            if (!has_tokens(start)) break;
            FourTotals parts[TOGETHER][LOADS] = {};
            UNROLL for (u32 n = 0; n < TOGETHER * LOADS; n++) {
                if (done + n / LOADS < others) parts[n / LOADS][n % LOADS] = part_of(other(done + n / LOADS))[(start + n % LOADS) * WARP];
            }
            UNROLL for (u32 n = 0; n < TOGETHER * LOADS; n++) {
                UNROLL for (u32 i = 0; i < 4; i++) sum(start + n % LOADS)[i] += parts[n / LOADS][n % LOADS].at[i];
            }
        }
    }
    return true;
}

// The fragments whose loads are in flight together.
constexpr u32 BATCH = least_of(TOKEN_FRAGMENTS, greatest_of((WARPGROUPS && RESIDENT == 1 && ROUTING != Grouped ? 8 : 4) / OCTETS, 1));

// Where this lane's results go. Its tokens are counted as it holds them, two to a fragment.
struct Destination {
    // From its first token and row.
    char* out;
    const char* residual;
    const Prepared* prepared;
    const u32* order;
    u32 pitch;
    // How many of each are left from there.
    int tokens, rows;

    static __device__ int offset(u32 token) { return token / 2 * 8 + token % 2; }
    __device__ bool has(u32 token, u32 octet = 0) const { return offset(token) < tokens && (!RAGGED || 8 * (int)octet < rows); }
};

// What a batch of this lane's sums still needs.
struct TokenTerms {
    u32 outputs[2 * BATCH];
    Prepared inputs[2 * BATCH];
    float residuals[2 * BATCH][ROW_OCTETS];

    __device__ void load(const Destination& to, u32 batch) {
        UNROLL for (u32 n = 0; n < 2 * BATCH; n++) {
            u32 token = 2 * BATCH * batch + n, offset = to.offset(token);
            outputs[n] = ROUTING == Grouped ? load_if(to.order + offset, to.has(token)) : offset;
            const Prepared* input = to.prepared + (ROUTING == Grouped && !SORTED ? outputs[n] / SHARING : offset);
            inputs[n] = {PREPARED ? load_if(&input->step, to.has(token)) : 1.0f, TERNARY ? load_if(&input->code_sum, to.has(token)) : 0};
            UNROLL for (u32 k = 0; k < ROW_OCTETS && FINISH == Residual; k++) {
                residuals[n][k] = load_if((const float*)(to.residual + (u64)outputs[n] * to.pitch) + 8 * k, to.has(token, k));
            }
        }
    }
};

template <u32 FRAGMENTS>
DEVICE void finish_tile(Total (&sums)[ROW_FRAGMENTS][FRAGMENTS][4], const Product& product, const Work& work, const Schedule& schedule,
                        const Prepared* prepared, Sharing sharing) {
    constexpr u32 BATCHES = FRAGMENTS / BATCH;
    const Tile tile = locate<TILE_ROWS>(product, work.row_tile);
    const TokenTile& these = work.tokens;
    u32 row = tile.first_row + 8 * ROW_OCTETS * row_warp();
    if (row >= tile.rows || warp_token() >= these.count) return;
    row += lane_row();
    u32 in_tile = warp_token() + threadIdx.x % 4 * 2, token = these.first + in_tile;
    u64 start = (ROUTING == Grouped ? 0 : (u64)token * tile.rows) + row;
    const Destination to = {(char*)(tile.of[0].out + start), (const char*)(tile.addends.residual + start),
                            prepared + (ROUTING == Grouped && !SORTED ? 0 : token), these.order + token,
                            tile.rows * (u32)sizeof(OUTPUT), (int)(these.count - in_tile), (int)(tile.rows - row)};
    RowTerms row_terms[ROW_OCTETS];
    UNROLL for (u32 k = 0; k < ROW_OCTETS; k++) {
        u32 existing = least_of(row + 8 * k, tile.rows - 1);
        row_terms[k] = {load_scales(tile, these.expert, existing), load_biases(tile, these.expert, existing)};
    }
    // Each batch's loads go before the last one's stores.
    TokenTerms batches[2];
    batches[0].load(to, 0);
    if constexpr (ROUTING != Grouped) if (!work.is_whole() && !join_shares(sums, work, schedule, sharing)) return;

    UNROLL for (u32 batch = 0; batch < BATCHES; batch++) {
        if (batch * BATCH % 4 == 0 && warp_token() + 8 * BATCH * batch >= these.count) break;
        if (batch + 1 < BATCHES) batches[(batch + 1) % 2].load(to, batch + 1);
        const TokenTerms& of_batch = batches[batch % 2];
        UNROLL for (u32 n = 0; n < 2 * BATCH; n++) {
            OUTPUT* out = (OUTPUT*)(to.out + (u64)of_batch.outputs[n] * to.pitch);
            UNROLL for (u32 k = 0; k < ROW_OCTETS; k++) {
                PerMatrix mine;
                UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
                    u32 octet = MATRICES * k + matrix;
                    Total sum = sums[octet % ROW_FRAGMENTS][BATCH * batch + n / 2][octet / ROW_FRAGMENTS * 2 + n % 2];
                    mine.at[matrix] = TERNARY ? sum - of_batch.inputs[n].code_sum : sum;
                }
                if constexpr (FINISH == Residual) row_terms[k].residual = of_batch.residuals[n][k];
                float result = finished(tile, mine, of_batch.inputs[n].step / GAIN, row_terms[k]);
                store_if(out + 8 * k, result, to.has(2 * BATCH * batch + n, k));
            }
        }
    }
}
