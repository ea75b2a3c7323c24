// Affine weights times TOKENS tokens at a time. Each block first rounds the tokens to 16-bit integers, with a step for
// each unit, and keeps them as high and low bytes. So two byte dot products serve four weights, and lose next to nothing.
// A team of TEAM lanes then takes ROWS rows, and each lane every TEAMth unit of them. The norm's root is applied last.
// Defines: INPUT, NORM, TOKENS, WARPS, TEAM, ROWS; BATCH, the steps whose loads are in flight together; and PANEL_UNITS, those that
// the block holds of each token. With several panels, each is rounded again for each of the block's tiles.

constexpr u32 THREADS = WARPS * WARP, TEAMS = THREADS / TEAM;
constexpr u32 MATRIX_UNITS = COLS / UNIT_COLS, UNITS = MATRIX_UNITS * (ROUTING == Mixed ? CHOSEN : 1);
constexpr u32 STEPS = div_ceil(UNITS, TEAM);
constexpr bool IN_PANELS = PANEL_UNITS < UNITS;
// The threads that round one token.
constexpr u32 READERS = THREADS / TOKENS;
static_assert(ROWS * TOKENS <= TEAM && WARPS % TOKENS == 0 && (!IN_PANELS || PANEL_UNITS % (BATCH * TEAM) == 0));

struct alignas(8 * UNIT_GROUPS) UnitTotals { float step, sums[UNIT_GROUPS]; };

// One token. Each octet of a unit is two words of high bytes and two of low ones.
struct FixedInput {
    // The spare columns put the octets of a unit in different banks.
    uint4 octets[4][PANEL_UNITS + 2];
    UnitTotals totals[PANEL_UNITS];
};

// Returns this warp's part of the sum of squares. A NaN goes on through its group's sum.
DEVICE float fix_input(FixedInput& fixed, const INPUT* x, const float* norm, const float* shares, u32 first_unit) {
    float squares = 0.0f;
    _Pragma("unroll 4") for (u32 first = 0; first < 4 * PANEL_UNITS; first += READERS) {
        u32 octet = 4 * first_unit + first + threadIdx.x % READERS;
        pin(octet);
        u32 unit = octet / 4, held = unit - first_unit;
        if (IN_PANELS && held >= PANEL_UNITS) break;
        Pack<INPUT, 8> stored = load_pack<8, UNITS * UNIT_COLS>(x, 8 * octet);
        Pack<float, 8> weights = NORM ? load_pack<8, COLS>(norm, 8 * octet) : Pack<float, 8>{};
        float share = ROUTING == Mixed ? shares[least_of(unit / MATRIX_UNITS, CHOSEN - 1)] : 1.0f;
        float wide[8], largest = 1e-30f, sum = 0.0f;
        UNROLL for (u32 i = 0; i < 8; i++) {
            wide[i] = to_float(stored.at[i]);
            if constexpr (NORM) squares += wide[i] * wide[i], wide[i] *= weights.at[i];
            largest = fmaxf(largest, fabsf(wide[i]));
            sum += wide[i];
        }
        largest = warp_reduce<4>(largest, Max());
        sum = warp_reduce<4 / UNIT_GROUPS>(sum, Sum());
        uint2 front = fixed_quad(wide, FULL_SCALE / largest), back = fixed_quad(wide + 4, FULL_SCALE / largest);
        if (unit >= UNITS) continue;
        fixed.octets[octet % 4][held] = {front.x, back.x, front.y, back.y};
        if (octet % 4 == 0) fixed.totals[held].step = largest * (share / FULL_SCALE);
        if (octet % (4 / UNIT_GROUPS) == 0) fixed.totals[held].sums[octet / 2 % UNIT_GROUPS] = sum * share;
    }
    return NORM ? warp_reduce(squares, Sum()) : 0.0f;
}

template <u32 WORDS> DEVICE void load_words(u32* to, const void* from) {
    if constexpr (WORDS % 2 == 1) UNROLL for (u32 i = 0; i < WORDS; i++) to[i] = load_weights((const u32*)from + i);
    if constexpr (WORDS == 2) {
        uint2 words = load_weights((const uint2*)from);
        to[0] = words.x, to[1] = words.y;
    }
    UNROLL for (u32 i = 0; i + 4 <= WORDS; i += 4) {
        uint4 words = load_weights((const uint4*)from + i / 4);
        to[i] = words.x, to[i + 1] = words.y, to[i + 2] = words.z, to[i + 3] = words.w;
    }
}

// One unit of one row, as it is stored.
struct Unit {
    u32 planes[CODE_BITS];
    Scaling scaling;

    __device__ void load(const char* row, u32 unit) {
        load_words<LOW_BITS>(planes, low_plane(row, unit));
        load_words<HIGH_BITS>(planes + LOW_BITS, high_plane(row, unit));
        load_words<SCALING_WORDS>(scaling.words, scalings_of(row) + unit / (SCALING_COLS / UNIT_COLS));
    }

    __device__ float times(u32 unit, const uint4 (&octets)[4], UnitTotals totals, float sum) const {
        UNROLL for (u32 group = 0; group < UNIT_GROUPS; group++) {
            int high = 0, low = 0;
            UNROLL for (u32 i = 4 / UNIT_GROUPS * group; i < 4 / UNIT_GROUPS * (group + 1); i++) {
                uint2 codes = octet_of(planes, planes + LOW_BITS, scaling.extras(unit), i);
                high = dot4<LARGEST_CODE>(codes.y, octets[i].y, dot4<LARGEST_CODE>(codes.x, octets[i].x, high));
                low = dot4<LARGEST_CODE>(codes.y, octets[i].w, dot4<LARGEST_CODE>(codes.x, octets[i].z, low));
            }
            Terms terms = scaling.terms(unit, group);
            sum = sum + terms.scale * ((256 * high + low) * totals.step) + terms.bias * totals.sums[group];
        }
        return sum;
    }
};

// `tiles` counts the tiles of ROWS rows over all segments.
KERNEL(THREADS) affine_gemv(Product product, const INPUT* x, const float* norm, u32 tokens, u32 tiles, float eps) {
    extern __shared__ uint4 shared[];
    FixedInput* inputs = (FixedInput*)shared;
    __shared__ float squares[TOKENS][READERS / WARP];
    u32 lane = threadIdx.x % TEAM, first_tile = blockIdx.x * TEAMS + threadIdx.x / TEAM;

    // Rows and units past the end repeat the last, and count for nothing.
    Unit weights[BATCH][MATRICES][ROWS] = {};
    auto load_batch = [&](const Tile& tile, const TokenTile& these, u32 first_step) {
        if (tile.first_row >= tile.rows) return;
        UNROLL for (u32 step = 0; step < BATCH; step++) {
            if (STEPS % BATCH != 0 && first_step + step >= STEPS) break;
            u32 unit = least_of((first_step + step) * TEAM + lane, UNITS - 1), expert = these.expert;
            if constexpr (ROUTING == Mixed) expert = product.routes.chosen[these.first * CHOSEN + unit / MATRIX_UNITS], unit %= MATRIX_UNITS;
            UNROLL for (u32 row = 0; row < ROWS; row++) {
                u64 offset = row_offset(tile, expert, least_of(tile.first_row + row, tile.rows - 1));
                UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
                    weights[step][matrix][row].load(tile.of[matrix].weights + offset, unit);
                }
            }
        }
    };

    // The whole block takes part.
    auto fix_inputs = [&](const TokenTile& these, u32 first_unit, bool is_first) {
        if (!is_first) __syncthreads();  // The last ones have been read.
        u32 thread = threadIdx.x;
        pin(thread);
        if (u32 t = TOKENS == 1 ? 0 : thread / READERS; TOKENS == 1 || t < these.count) {
            u64 token = these.input(t);
            float part = fix_input(inputs[t], x + token * (UNITS * UNIT_COLS), norm, product.routes.shares + token * CHOSEN, first_unit);
            float& of_warp = squares[t][thread % READERS / WARP];
            if (NORM && thread % WARP == 0) of_warp = first_unit > 0 ? of_warp + part : part;
        }
        __syncthreads();
    };
    // Lane ROWS * t + r of a team finishes row r of token t.
    auto own_inverse_root = [&](const TokenTile& these) {
        float sum = 0.0f;
        if constexpr (NORM) UNROLL for (float part : squares[least_of(lane / ROWS, these.count - 1)]) sum += part;
        return NORM ? rsqrtf(sum / COLS + eps) : 1.0f;
    };

    if (NORM && blockIdx.x + blockIdx.y == 0) for (u32 col = 32 * threadIdx.x; col < COLS; col += 32 * THREADS) prefetch(norm + col);
    if (ROUTING != Unrouted) wait_for_inputs();
    for (u64 index = blockIdx.y; index < token_tiles<TOKENS>(tokens); index += gridDim.y) {
        TokenTile these = locate_tokens<TOKENS>(product.routes, index, tokens);
        if (these.count == 0) break;
        // Otherwise every comparison with the lane is kept, as a mask, in scalar registers that wide waves run out of.
        pin(lane), pin(first_tile);
        if (EXPERT_BIASES || TOKENS > 4) pin(these.first);
        if (TOKENS > 4) pin(these.count);
        load_batch(locate<ROWS>(product, first_tile), these, 0);
        if (ROUTING == Unrouted) wait_for_inputs();
        if (!IN_PANELS) fix_inputs(these, 0, index == blockIdx.y);

        pin(lane);
        u32 my_token = these.output(lane / ROWS);
        float inverse_root = IN_PANELS ? 1.0f : own_inverse_root(these);

        // The teams of a warp go round together, and with panels those of the block.
        for (u32 at = first_tile; at - threadIdx.x % (IN_PANELS ? THREADS : WARP) / TEAM < tiles; at += gridDim.x * TEAMS) {
            pin(lane);
            Tile tile = locate<ROWS>(product, at);
            u32 my_row = lane / ROWS < these.count ? tile.first_row + lane % ROWS : tile.rows;
            RowTerms row_terms = load_terms(tile, these.expert, my_token, my_row);
            if (ROUTING == Mixed && EXPERT_BIASES && my_row < tile.rows) row_terms.biases = mix_biases(tile, product.routes, my_token, my_row);
            PerMatrix mine = {};
            float sums[TOKENS][MATRICES][ROWS] = {};
            _Pragma("unroll 1") for (u32 first_step = 0; first_step < STEPS; first_step += BATCH) {
                if (first_step > 0 || at != first_tile) load_batch(tile, these, first_step);
                if (IN_PANELS && first_step * TEAM % PANEL_UNITS == 0) fix_inputs(these, first_step * TEAM, false);
                UNROLL for (u32 step = 0; step < BATCH; step++) {
                    u32 unit = (first_step + step) * TEAM + lane;
                    u32 count = these.count;
                    pin(unit);
                    if (TOKENS > 4) pin(count);
                    if (UNITS % (BATCH * TEAM) != 0 && unit >= UNITS) continue;
                    // Each expert's row starts a scaling anew, also where the last one ended within one.
                    u32 in_row = COLS % SCALING_COLS == 0 ? unit : unit % MATRIX_UNITS, held = IN_PANELS ? unit % PANEL_UNITS : unit;
                    UNROLL for (u32 t = 0; t < TOKENS; t++) {
                        if (t >= count) continue;
                        uint4 octets[4];
                        UNROLL for (u32 i = 0; i < 4; i++) octets[i] = inputs[t].octets[i][held];
                        UnitTotals totals = inputs[t].totals[held];
                        UNROLL for (u32 i = 0; i < MATRICES * ROWS; i++) {
                            sums[t][i / ROWS][i % ROWS] = weights[step][i / ROWS][i % ROWS].times(in_row, octets, totals, sums[t][i / ROWS][i % ROWS]);
                        }
                    }
                }
            }
            UNROLL for (u32 i = 0; i < TOKENS * ROWS; i++) {
                UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
                    float sum = warp_reduce<TEAM>(sums[i / ROWS][matrix][i % ROWS], Sum());
                    if (lane == i) mine.at[matrix] = sum;
                }
            }
            store(tile, my_token, my_row, mine, IN_PANELS ? own_inverse_root(these) : inverse_root, row_terms);
        }
    }
}
