// The warp of `ring_gemv.cu` that fills the ring. Defines: FOLLOWS_ROUTED, if the link before has the same routes.

// Starts to copy a piece's `rows` of one matrix, and returns their bytes. The slots of rows that do not exist are left as they are.
DEVICE u32 fetch_rows(Shared to, const char* from, u32 rows, const Piece& piece, Barrier filled) {
    u32 codes = piece.spans * SPAN_BYTES, scalings = scaling_bytes(piece.spans);
    if constexpr (ROW_PIECES == 1 && SLOT_BYTES == ROW_BYTES) {
        if (is_filler()) start_run(to, from, rows * SLOT_BYTES, filled);
        return rows * SLOT_BYTES;
    }
    if (is_filler()) {
        _Pragma("unroll 2") for (u32 row = 0; row < rows; row++, to += SLOT_BYTES, from += ROW_BYTES) {
            start_run(to, from + piece.first_span * SPAN_BYTES, ROW_PIECES == 1 ? codes + scalings : codes, filled);
            if (ROW_PIECES == 1 || SPAN_SCALING_BYTES == 0) continue;
            start_run(to + SCALINGS_AT, from + ROW_SPANS * SPAN_BYTES + piece.first_span * SPAN_SCALING_BYTES, scalings, filled);
        }
    }
    return rows * (codes + scalings);
}

// The expert of a tile of tokens. In a mixed product, lane s gets that of slot s.
DEVICE u32 experts_of(const Routes& routes, u32 token_tile) {
    if constexpr (ROUTING == Mixed) return choose_experts(routes, token_tile, CHOSEN);
    if constexpr (ROUTING == Choosing) return choose_expert(routes, token_tile);
    return ROUTING == Grouped ? routes.tiles[token_tile].expert : 0;
}

DEVICE void fetch_stage(const Stages& ring, const Tile& tile, u32 experts, u32 panel, u32 step) {
    u32 bytes = 0;
    _Pragma("unroll 1") for (u32 in_stage = 0; in_stage < PIECES; in_stage++) {
        const Piece piece(panel, step, in_stage);
        u32 expert = ROUTING == Unrouted ? 0 : __shfl_sync(~0u, experts, piece.side), row = tile.first_row + in_stage % STACKED * PIECE_ROWS;
        if (piece.spans == 0 || row >= tile.rows) break;
        UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
            Shared to = ring.stage() + in_stage * PIECE_BYTES + matrix * PIECE_ROWS * SLOT_BYTES;
            const char* from = tile.of[matrix].weights + row_offset(tile, expert, row);
            bytes += fetch_rows(to, from, least_of(PIECE_ROWS, tile.rows - row), piece, ring.filled());
        }
    }
    if (is_filler()) end_stage(ring.filled(), bytes);
}

DEVICE void fetch_link(const Link& link, u32 index, Chain& chain) {
    // The weights of an expert's second product are on their way while its first one runs.
    if (ROUTING != Unrouted && !FOLLOWS_ROUTED) chain.enter(index);
    Share(link, index).for_each_run([&](u32 token_tile, u32 panel, u32 first, u32 end) {
        u32 experts = experts_of(link.product.routes, token_tile);
        _Pragma("unroll 1") for (u32 row_tile = first; row_tile < end; row_tile++) {
            const Tile tile = locate<TILE_ROWS>(link.product, row_tile);
            _Pragma("unroll 1") for (u32 step = 0; step < STEPS; step++, chain.stages.advance()) {
                chain.stages.wait_until_emptied();
                fetch_stage(chain.stages, tile, experts, panel, step);
            }
        }
    });
}
