// A tile of a product on NVIDIA's tensor cores, and what shared memory holds of it for one step along the columns.
// Weights are the A operand and tokens are B, so codes stay packed until they are in registers.
//
// Defines: NARROW, the type that is multiplied; WARPGROUPS, for Hopper's kernel; DEPTH, the spans in a step; and the
// tiling: a warp takes ROW_FRAGMENTS by TOKEN_FRAGMENTS fragments of 16 by 8, and a tile has ROW_WARPS by TOKEN_WARPS warps.

constexpr bool TERNARY = same_type<WEIGHT, ternary>;
// Whether the weights are multiplied as they are stored.
constexpr bool DIRECT = same_type<WEIGHT, NARROW>;
// An f32 is the sum of two f16, to 22 bits. Three of the four products of those are taken, and the least is left out.
// The instructions round their sums towards zero, so each step has sums of its own, lest that add up over a long row.
constexpr bool IN_HALVES = same_type<WEIGHT, float>;
constexpr u32 TILE_WARPS = ROW_WARPS * TOKEN_WARPS;
// A slot holds one row of one matrix.
constexpr u32 SLOTS = 16 * ROW_FRAGMENTS * ROW_WARPS, TILE_ROWS = SLOTS / MATRICES;
constexpr u32 TILE_TOKENS = 8 * TOKEN_FRAGMENTS * TOKEN_WARPS;
// A span is what a lane unpacks of a row at once, and a part of it is what two instructions use up.
constexpr u32 SPAN_COLS = IN_HALVES ? 32 : DIRECT ? 128 / sizeof(NARROW) : 128, PARTS = IN_HALVES ? 2 : SPAN_COLS * sizeof(NARROW) / 64;
constexpr u32 STEPS = div_ceil(PADDED_COLS, DEPTH * SPAN_COLS), TOKEN_CHUNKS = 4 * PARTS * DEPTH;

// The bytes of a row's span: of its codes, and of what scales them.
#if AFFINE
constexpr u32 SPAN_BYTES = 16 * CODE_BITS, SPAN_SCALING_BYTES = SPAN_COLS / SCALING_COLS * sizeof(Scaling);
constexpr float GAIN = WIDENED_GAIN;
#elif FP8
constexpr u32 SPAN_BYTES = 128, SPAN_SCALING_BYTES = BLOCKED ? sizeof(float) : 0;
constexpr float GAIN = DIRECT ? 1.0f : BLOCKED ? WIDENED_GAIN : E4M3_GAIN;
#else
constexpr u32 SPAN_BYTES = TERNARY ? 32 : 128, SPAN_SCALING_BYTES = 0;
constexpr float GAIN = IN_HALVES ? F16_GAIN : 1.0f;
#endif

// Whether each step has sums of its own, which are scaled as they join the tile's.
constexpr bool SCALES_SUMS = DIRECT && SPAN_SCALING_BYTES > 0;

typedef Accumulator<TERNARY>::Type Total;
typedef Total Sums[ROW_FRAGMENTS][TOKEN_FRAGMENTS][4];

// A stage is the tokens, each slot's codes, and each slot's scalings. Those come in whole chunks of 16 bytes, of which
// a step may use only a piece.
typedef Swizzled<TILE_TOKENS, TOKEN_CHUNKS> TokenPanels;
constexpr u32 SLOT_BYTES = DEPTH * SPAN_BYTES, STEP_SCALING_BYTES = DEPTH * SPAN_SCALING_BYTES;
// Records of three words may run on into one more chunk.
constexpr bool SCALINGS_STRADDLE = SPAN_SCALING_BYTES == 12;
constexpr u32 SLOT_SCALING_BYTES = SCALINGS_STRADDLE ? 32 : div_ceil(STEP_SCALING_BYTES, 16) * 16;
static_assert(!SCALINGS_STRADDLE || DEPTH <= 2);
constexpr u32 WEIGHTS_AT = TokenPanels::BYTES, SCALINGS_AT = WEIGHTS_AT + SLOTS * SLOT_BYTES;
constexpr u32 USED_BYTES = SCALINGS_AT + SLOTS * SLOT_SCALING_BYTES, STAGE_BYTES = div_ceil(USED_BYTES, 1024) * 1024;

// Rows of a whole line are swizzled as the tokens are.
DEVICE u32 weight_at(u32 slot, u32 byte) { return WEIGHTS_AT + slot * SLOT_BYTES + (SLOT_BYTES == 128 ? byte ^ slot % 8 * 16 : byte); }

// A warp has OCTETS runs of eight slots. Half h of its fragment i is octet ROW_FRAGMENTS * h + i, and the octets take
// the matrices in turn, so one lane has both sums of a gate.
constexpr u32 OCTETS = 2 * ROW_FRAGMENTS, ROW_OCTETS = OCTETS / MATRICES;
// Each matrix has a run of slots to itself, unless an instruction would then find its rows unevenly spaced.
constexpr bool INTERLEAVED = WARPGROUPS && DIRECT && ROW_FRAGMENTS < MATRICES;

static constexpr u32 slot_of_octet(u32 row_warp, u32 octet) {
    return INTERLEAVED ? 8 * (OCTETS * row_warp + octet) : octet % MATRICES * TILE_ROWS + 8 * (ROW_OCTETS * row_warp + octet / MATRICES);
}

DEVICE u32 row_warp() { return warp_index() % ROW_WARPS; }
DEVICE u32 warp_token() { return TOKEN_WARPS == 1 ? 0 : threadIdx.x / WARP / ROW_WARPS * 8 * TOKEN_FRAGMENTS; }

// Which of an octet's rows this lane has. Where spans share a swizzled line, neighbouring rows would share their banks.
DEVICE u32 lane_row() {
    u32 g = threadIdx.x % WARP / 4;
    return SLOT_BYTES == 128 && DEPTH > 1 ? __brev(g) >> 29 : g;
}
