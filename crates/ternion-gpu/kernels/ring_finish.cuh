// The warps of `ring_gemv.cu` that add up the others' sums, in a fixed order, and store the results. A thread takes one row
// of one token in each turn. Defines: MOST_TILES, those of a block if there are several panels.

constexpr u32 TILE_RESULTS = TOKENS * TILE_ROWS, RESULT_TURNS = div_ceil(TILE_RESULTS, FINISHER_THREADS);
// The sums of the panels so far.
typedef PerMatrix PanelSums[greatest_of(MOST_TILES, 1)][TILE_RESULTS];
static_assert(PANELS == 1 || PANEL_SUMS_AT + sizeof(PanelSums) <= SHARED_BYTES);

template <u32 COUNT> DEVICE float sum_of(const float* parts) {
    if constexpr (COUNT > 4) return sum_of<COUNT / 2>(parts) + sum_of<COUNT / 2>(parts + COUNT / 2);
    auto loaded = *(const Pack<float, least_of(COUNT, 4)>*)parts;
    float sum = loaded.at[0];
    UNROLL for (u32 i = 1; i < least_of(COUNT, 4); i++) sum += loaded.at[i];
    return sum;
}

// Of a row of the tile.
DEVICE PerMatrix total_of(const TileSums& sums, u32 token, u32 row) {
    PerMatrix totals = {};
    UNROLL for (u32 n = 0; n < MATRICES * HALVES; n++) {
        const float* of_warps = sums.of[token + n / MATRICES][n % MATRICES * PIECE_ROWS + row % PIECE_ROWS];
        totals.at[n % MATRICES] += sum_of<WARPS / STACKED>(of_warps + row / PIECE_ROWS * TEAM);
    }
    return totals;
}

// Where a result goes, and what its sums still need.
struct Destination {
    u32 output, row;
    RowTerms terms;
};

DEVICE void finish_tile(const Link& link, Chain& chain, const TokenTile& these, u32 row_tile, u32 panel, PerMatrix* earlier) {
    const Tile tile = locate<TILE_ROWS>(link.product, row_tile);
    auto result = [](u32 turn) { return turn * FINISHER_THREADS + finisher_thread(); };
    Destination to[RESULT_TURNS];
    UNROLL for (u32 turn = 0; turn < RESULT_TURNS; turn++) {
        u32 token = result(turn) / TILE_ROWS, row = token < these.count ? tile.first_row + result(turn) % TILE_ROWS : tile.rows;
        to[turn] = {these.output(token), row, load_terms(tile, these.expert, these.output(token), row)};
        if (ROUTING == Mixed && EXPERT_BIASES && row < tile.rows) to[turn].terms.biases = mix_biases(tile, link.product.routes, these.first, row);
    }
    chain.sums.wait_until_filled();
    const TileSums& sums = chain.sums_at_hand<TileSums>();
    UNROLL for (u32 turn = 0; turn < RESULT_TURNS; turn++) {
        u32 token = result(turn) / TILE_ROWS;
        if (token >= these.count) break;
        PerMatrix totals = total_of(sums, token, result(turn) % TILE_ROWS);
        if constexpr (PANELS > 1) {
            UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) totals.at[matrix] += panel > 0 ? earlier[result(turn)].at[matrix] : 0.0f;
            earlier[result(turn)] = totals;
            if (panel + 1 < PANELS) continue;
        }
        float of_token = NORM || TERNARY ? sum_of<READERS>(sums.parts + token * READERS) : 0.0f;
        if constexpr (TERNARY) UNROLL for (float& total : totals.at) total -= of_token;
        float step = TERNARY ? sums.steps[token * READERS] : RowStatistics{of_token}.inverse_root(link.eps) / GAIN;
        store(tile, to[turn].output, to[turn].row, totals, step, to[turn].terms);
    }
    __syncwarp();
    chain.sums.emptied().arrive_as_warp<1>();
    chain.sums.advance();
}

DEVICE void finish_link(const Link& link, u32 index, Chain& chain) {
    const Routes& routes = link.product.routes;
    chain.open(index);
    if constexpr (ROUTING == Choosing) {
        if (finisher_thread() < WARP) for (u32 token = blockIdx.x; token < link.tokens; token += GRID_BLOCKS) store_route(routes, token);
    }
    Share(link, index).for_each_run([&](u32 token_tile, u32 panel, u32 first, u32 end) {
        TokenTile these = tokens_of(link, token_tile);
        if (ROUTING == Choosing && (EXPERT_BIASES || FP8)) these.expert = choose_expert(routes, token_tile);
        _Pragma("unroll 1") for (u32 row_tile = first; row_tile < end; row_tile++) {
            finish_tile(link, chain, these, row_tile, panel, shared_at<PanelSums>(PANEL_SUMS_AT)[PANELS > 1 ? row_tile - first : 0]);
        }
    });
    // The next link may share out the room of the panels' sums otherwise.
    if (PANELS > 1) sync_finishers();
    chain.close(index);
}
