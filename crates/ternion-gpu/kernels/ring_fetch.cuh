// The warp of `ring_gemv.cu` that fills the ring. Defines: FOLLOWS_ROUTED, if the link before has the same routes.

constexpr bool SCALINGS_APART = ROW_PIECES > 1 && SPAN_SCALING_BYTES > 0;

// They are too short for the copy engine, so two lanes take those of each row.
DEVICE void fetch_scalings(Shared to, const char* from, u32 rows, const Piece& piece) {
    u32 row = threadIdx.x % WARP / 2, own = threadIdx.x % 2 * 16, bytes = row < rows ? scaling_bytes(piece.spans) : 0;
    to += row * SLOT_BYTES + SCALINGS_AT + own, from += row * ROW_BYTES + ROW_SPANS * SPAN_BYTES + piece.first_span * SPAN_SCALING_BYTES + own;
    UNROLL for (u32 first = 0; first < scaling_bytes(PIECE_SPANS); first += 32) start_copy(to + first, from + first, first + own < bytes);
}

// Starts to copy a piece's `rows` of one matrix, and returns the bytes of its runs. The slots of rows that do not exist are left as
// they are.
DEVICE u32 fetch_rows(Shared to, const char* from, u32 rows, const Piece& piece, Barrier filled) {
    u32 bytes = ROW_PIECES == 1 ? SLOT_BYTES : piece.spans * SPAN_BYTES;
    if (is_filler()) {
        _Pragma("unroll 2") for (u32 run = 0; run * RUN_ROWS < rows; run++) {
            const char* start = from + run * RUN_ROWS * ROW_BYTES + piece.first_span * SPAN_BYTES;
            start_run(to + run * slot_at(RUN_ROWS), start, least_of(RUN_ROWS, rows - run * RUN_ROWS) * bytes, filled);
        }
    }
    if (SCALINGS_APART) fetch_scalings(to, from, rows, piece);
    return rows * bytes;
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
            Shared to = ring.stage() + in_stage * PIECE_BYTES + slot_at(matrix * PIECE_ROWS);
            const char* from = tile.of[matrix].weights + row_offset(tile, expert, row);
            bytes += fetch_rows(to, from, least_of(PIECE_ROWS, tile.rows - row), piece, ring.filled());
        }
    }
    end_stage<SCALINGS_APART>(ring.filled(), bytes);
}

DEVICE void fetch_link(const Link& link, u32 index, Chain& chain) {
    // The weights of an expert's second product are on their way while its first one runs.
    if (ROUTING != Unrouted && !FOLLOWS_ROUTED) chain.enter(index);
    Share(link, index).for_each_run([&](u32 token_tile, u32 panel, u32 first, u32 end) {
        u32 experts = experts_of(link.product.routes, token_tile);
        _Pragma("unroll 1") for (u32 row_tile = first; row_tile < end; row_tile++) {
            const Tile tile = locate<TILE_ROWS>(link.product, row_tile);
            _Pragma("unroll 1") for (u32 step = 0; step < STEPS; step++, chain.stages.advance()) {
                chain.wait_for_room(index, ROUTING == Choosing || ROUTING == Mixed);
                fetch_stage(chain.stages, tile, experts, panel, step);
            }
        }
    });
}
