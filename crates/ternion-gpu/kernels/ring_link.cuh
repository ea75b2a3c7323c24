// How a link of `ring_gemv.cu` divides its product, and what shared memory holds of its weights.
//
// A span is 128 columns. A piece is 16 slots, each with PIECE_SPANS spans of one row of one matrix: their codes, and then
// their scalings. A stage has PIECES of them, each for a team of warps. They are the experts of a mixed product, side by
// side, and are otherwise one under another. An input that is too wide to hold is taken in PANELS, each for all of the
// block's tiles in turn. Defines: those; SLOT_BYTES; RUN_ROWS; INPUT; TOKENS, those of a tile; and ONE_TILE, if the step has no more.

// What a link does not have is null. See `Extras` in the plan.
struct Gating {
    const float* gate;
    const float* norm;
    float eps;
    u32 padding;
};

struct Change {
    const float* order;
    const float* signs;
};

// That of one segment.
struct Adapter {
    const char* down;
    const float* scales;
    const char* up;
    float scale;
    u32 rank;
};

struct Link {
    Product product;
    Gating gating;
    Change change;
    Adapter adapters[4];
    const INPUT* x;
    const float* norm;
    u32 tokens;
    // The tiles of TILE_ROWS rows over all segments.
    u32 row_tiles;
    float eps;
    // A launch packs its arguments, and would not leave this room by itself.
    u32 padding;
};

constexpr bool TERNARY = same_type<WEIGHT, ternary>, DENSE = !AFFINE && !FP8 && !TERNARY;
constexpr u32 TEAM = WARPS / PIECES;
constexpr u32 SPAN_COLS = 128, ROW_SPANS = PADDED_COLS / SPAN_COLS, ROW_PIECES = div_ceil(ROW_SPANS, PIECE_SPANS);

// The bytes of a row's span: of its codes, and of what scales them.
#if AFFINE
constexpr u32 SPAN_BYTES = 16 * CODE_BITS, SPAN_SCALING_BYTES = SPAN_COLS / SCALING_COLS * sizeof(Scaling);
#elif FP8
constexpr u32 SPAN_BYTES = SPAN_COLS, SPAN_SCALING_BYTES = BLOCKED ? sizeof(float) : 0;
#else
constexpr u32 SPAN_BYTES = TERNARY ? SPAN_COLS / 4 : 2 * SPAN_COLS, SPAN_SCALING_BYTES = 0;
#endif

constexpr u32 SIDE_BY_SIDE = ROUTING == Mixed ? CHOSEN : 1, STACKED = ROUTING == Mixed ? 1 : PIECES;
constexpr u32 PIECE_ROWS = 16 / MATRICES, TILE_ROWS = STACKED * PIECE_ROWS;
// The stages of a tile in one panel, and the spans of a token's input that they meet.
constexpr u32 STEPS = div_ceil(SIDE_BY_SIDE * ROW_PIECES, PANELS * PIECES / STACKED);
constexpr u32 INPUT_SPANS = PANELS > 1 ? STEPS * PIECE_SPANS : SIDE_BY_SIDE * ROW_SPANS;

static constexpr u32 scaling_bytes(u32 spans) { return div_ceil(spans * SPAN_SCALING_BYTES, 16) * 16; }

// The copy engine takes 50 cycles for each copy that one warp starts, so a run of RUN_ROWS whole rows is one copy. Runs of one or two
// take an odd number of 16-byte chunks, so that eight of them start in different banks.
static constexpr u32 slot_at(u32 slot) { return slot * SLOT_BYTES + (RUN_ROWS == 2 ? slot / 2 * 16 : 0); }
// A lane has two slots, one for each half of the instruction's rows. These go from either to the other.
static constexpr u32 slot_in(u32 half, u32 row) { return RUN_ROWS == 2 ? 2 * row + half : 8 * half + row; }
static constexpr u32 row_of(u32 slot) { return RUN_ROWS == 2 ? slot % 2 * 8 + slot / 2 : slot; }

constexpr u32 SCALINGS_AT = PIECE_SPANS * SPAN_BYTES, PIECE_BYTES = slot_at(16);
static_assert(ROW_PIECES == 1 ? SLOT_BYTES == ROW_BYTES : RUN_ROWS == 1 && SLOT_BYTES >= SCALINGS_AT + scaling_bytes(PIECE_SPANS));
static_assert(PIECES * PIECE_BYTES <= STAGE_BYTES);
static_assert(ROW_PIECES == 1 || PIECE_SPANS * SPAN_SCALING_BYTES % 16 == 0);

// Which of the eight rows of each half this lane has. Lanes that load together then meet different banks.
DEVICE u32 lane_row() {
    u32 g = threadIdx.x % WARP / 4;
    return SPAN_BYTES == SPAN_COLS ? g : __brev(g) >> 29;
}

struct Piece {
    // Which of a token's experts it is of, in a mixed product.
    u32 side;
    // Within a row, and within the input that the block holds.
    u32 first_span, first_input_span;
    u32 spans;

    __device__ Piece(u32 panel, u32 step, u32 in_stage) {
        u32 index = ROUTING == Mixed ? step * PIECES + in_stage : panel * STEPS + step;
        side = SIDE_BY_SIDE > 1 ? index / ROW_PIECES : 0, first_span = (index - side * ROW_PIECES) * PIECE_SPANS;
        first_input_span = ROUTING == Mixed ? side * ROW_SPANS + first_span : step * PIECE_SPANS;
        constexpr bool ARE_ALL_FULL = STEPS * PANELS * PIECES / STACKED * PIECE_SPANS == SIDE_BY_SIDE * ROW_SPANS;
        spans = ARE_ALL_FULL ? PIECE_SPANS : index < SIDE_BY_SIDE * ROW_PIECES ? least_of(PIECE_SPANS, ROW_SPANS - first_span) : 0;
    }
};

// The tiles that a block takes: an even share of all, counted down the rows for each tile of tokens in turn.
struct Share {
    // `block` is its place among the blocks, of which the first have a tile if any has.
    u32 row_tiles, block, token_tile, first, count;

    // The whole warp takes part.
    __device__ Share(const Link& link, u32 index) : row_tiles(link.row_tiles) {
        u32 across = ONE_TILE ? 1 : token_tiles<TOKENS>(link.tokens);
        if constexpr (ROUTING == Grouped) {
            int used = 0;
            _Pragma("unroll 4") for (u32 at = threadIdx.x % WARP; at < across; at += WARP) used += link.product.routes.tiles[at].count > 0;
            across = warp_sum(used);
        }
        // Neighbouring links may run at once, so their spare tiles go to different blocks.
        block = index % 2 ? GRID_BLOCKS - 1 - blockIdx.x : blockIdx.x;
        u32 each = across * row_tiles / GRID_BLOCKS, spare = across * row_tiles % GRID_BLOCKS;
        first = block * each + least_of(block, spare), count = each + (block < spare);
        token_tile = ONE_TILE ? 0 : first / row_tiles, first -= token_tile * row_tiles;
    }

    // Calls `visit(token_tile, panel, first, end)` for each run of tiles of rows that meets one input. With ONE_TILE, it may also
    // be called for an empty run.
    template <class Visit> __device__ void for_each_run(Visit visit, bool even_if_empty = false) {
        _Pragma("unroll 1") for (; count > 0 || (ONE_TILE && even_if_empty); token_tile++, first = 0) {
            u32 end = ONE_TILE ? first + count : least_of(row_tiles, first + count);
            _Pragma("unroll 1") for (u32 panel = 0; panel < PANELS; panel++) visit(token_tile, panel, first, end);
            count -= end - first;
            if (ONE_TILE) break;
        }
    }
};

// The expert is left out where the warp would have to choose it.
DEVICE TokenTile tokens_of(const Link& link, u32 token_tile) {
    if constexpr (ROUTING == Choosing) return {0, token_tile, 1};
    else return locate_tokens<TOKENS>(link.product.routes, token_tile, link.tokens);
}
