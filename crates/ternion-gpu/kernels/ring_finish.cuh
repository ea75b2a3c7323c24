// The warps of `ring_gemv.cu` that add up the others' sums, in a fixed order, and store the results. A thread takes one row
// of one token in each turn. Defines: MOST_TILES, those of a block if there are several panels or adapters.

constexpr u32 TILE_RESULTS = TOKENS * TILE_ROWS, RESULT_TURNS = div_ceil(TILE_RESULTS, FINISHER_THREADS);
// The sums of the panels so far.
typedef PerMatrix PanelSums[greatest_of(MOST_TILES, 1)][TILE_RESULTS];
static_assert(MOST_TILES == 0 || PANEL_SUMS_AT + sizeof(PanelSums) + ADAPTED * sizeof(InnerColumns) <= SHARED_BYTES);

template <u32 COUNT, u32 STRIDE = 1> DEVICE float sum_of(const float* parts) {
    if constexpr (COUNT == 1) return *parts;
    else return sum_of<COUNT / 2, STRIDE>(parts) + sum_of<COUNT / 2, STRIDE>(parts + COUNT / 2 * STRIDE);
}

// Of a row of the tile.
DEVICE PerMatrix total_of(const TileSums& sums, u32 token, u32 row) {
    PerMatrix totals = {};
    UNROLL for (u32 n = 0; n < MATRICES * HALVES; n++) {
        const float* first = &sums.of[row / PIECE_ROWS * TEAM][token + n / MATRICES][row_of(n % MATRICES * PIECE_ROWS + row % PIECE_ROWS)];
        totals.at[n % MATRICES] += sum_of<WARPS / STACKED, sizeof(sums.of[0]) / sizeof(float)>(first);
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
    chain.release_sums();
}

// With adapters, the sums of all the block's tiles wait until the last. A thread takes one of their rows in each turn.
struct AdaptedRows {
    static constexpr u32 TURNS = div_ceil(greatest_of(MOST_TILES, 1) * TILE_ROWS, FINISHER_THREADS);
    const Link& link;
    const Share& share;

    // Calls `visit(turn, index, tile, row)` for those that exist.
    template <class Visit> __device__ void for_each(Visit visit) const {
        UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
            u32 index = turn * FINISHER_THREADS + finisher_thread();
            const Tile tile = locate<TILE_ROWS>(link.product, share.first + index / TILE_ROWS);
            if (u32 row = tile.first_row + index % TILE_ROWS; index < share.count * TILE_ROWS && row < tile.rows) visit(turn, index, tile, row);
        }
    }

    __device__ void prefetch_ups() const {
        for_each([&](u32, u32, const Tile& tile, u32 row) {
            UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
                const Adapter& adapter = link.adapters[tile.segment + matrix];
                for (u32 first = 0; first < adapter.rank; first += 32 / sizeof(ADAPTER)) prefetch(up_row(adapter, row) + first);
            }
        });
    }

    __device__ void finish(Chain& chain, const u32* posted) const {
        PerMatrix* totals = &shared_at<PerMatrix>(PANEL_SUMS_AT);
        InnerColumns& inner = shared_at<InnerColumns>(PANEL_SUMS_AT + sizeof(PanelSums));
        float squares;
        auto keep = [&](u32 tile) {
            chain.sums.wait_until_filled();
            const TileSums& sums = chain.sums_at_hand<TileSums>();
            if (finisher_thread() < TILE_ROWS) totals[tile * TILE_ROWS + finisher_thread()] = total_of(sums, 0, finisher_thread());
            squares = NORM ? sum_of<READERS>(sums.parts) : 0.0f;
            chain.release_sums();
        };
        // The multipliers can be two tiles ahead, and are busy with those meanwhile.
        u32 tile = 0;
        _Pragma("unroll 1") for (; tile + 2 < share.count; tile++) keep(tile);
        RowTerms terms[TURNS];
        for_each([&](u32 turn, u32, const Tile& tile, u32 row) { terms[turn] = load_terms(tile, 0, 0, row); });
        collect(inner, link, posted);
        for_each([&](u32 turn, u32, const Tile& tile, u32 row) {
            UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) terms[turn].biases.at[matrix] += adapter_term(inner, link, tile.segment + matrix, row);
        });
        _Pragma("unroll 1") for (; tile < share.count; tile++) keep(tile);
        sync_finishers();
        float step = RowStatistics{squares}.inverse_root(link.eps) / GAIN;
        for_each([&](u32 turn, u32 index, const Tile& tile, u32 row) { store(tile, 0, row, totals[index], step, terms[turn]); });
    }
};

DEVICE void finish_adapted_link(const Link& link, u32 index, Chain& chain) {
    const Share share(link, index);
    const AdaptedRows rows = {link, share};
    rows.prefetch_ups();
    chain.open(index);
    if (share.count > 0) rows.finish(chain, chain.posted(index));
    sync_finishers();  // The next link may share out the room of the sums otherwise.
    chain.close(index);
    if (share.count > 0 && finisher_thread() / WARP == FINISHERS - 1) chain.clear_posted(index, least_of(link.row_tiles, GRID_BLOCKS));
}

DEVICE void finish_link(const Link& link, u32 index, Chain& chain) {
    if constexpr (ADAPTED) return finish_adapted_link(link, index, chain);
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
