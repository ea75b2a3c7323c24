// What the product kernels share: segments, tiles of weights and of tokens, and what becomes of their sums.
// Defines: ROW_BYTES, OUTPUT, FINISH, ACTIVATION, ROUTING, EXPERT_BIASES, and SHARING, the consecutive choices that have the same
// input.

enum Finish { Store, Gate, Activate, Residual };

enum Routing {
    // There are no experts.
    Unrouted,
    // A tile of tokens is one choice, whose expert is in `chosen`.
    Indexed,
    // Likewise, but its warps choose from the logits, and the launch writes `chosen` and `shares`.
    Choosing,
    // The tiles come from `group_by_expert`.
    Grouped,
    // A tile is one token. Its experts' matrices act as one, side by side, on inputs scaled by their shares.
    Mixed,
};

// A gate needs the same rows of two matrices together.
constexpr u32 MATRICES = FINISH == Gate ? 2 : 1;

struct Segment {
    const char* weights;
    const float* bias;
    OUTPUT* out;
    float scale;
    u32 rows;
};

struct Product {
    Segment segments[4];
    Addends addends;
    Routes routes;
};

// A run of weight rows within one segment. Those at or past `rows` do not exist.
struct Tile {
    Segment of[MATRICES];
    Addends addends;
    u32 segment;
    u32 first_row;
    u32 rows;
};

// Tiles are counted through the segments in turn, and none straddles two.
template <u32 TILE_ROWS> DEVICE Tile locate(const Product& product, u32 index) {
    Tile tile;
    tile.segment = 0;
    UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) tile.of[matrix] = product.segments[matrix];
    if constexpr (FINISH == Store) {
        // Field by field, since choosing between whole segments would copy the parameters to local memory.
        Segment& chosen = tile.of[0];
        UNROLL for (u32 later = 1; later < 4; later++) {
            u32 tiles = div_ceil(chosen.rows, TILE_ROWS);
            bool beyond = index >= tiles;
            [[maybe_unused]] const Segment& next = product.segments[later];
            index -= beyond ? tiles : 0;
            tile.segment += beyond;
            chosen = {beyond ? next.weights : chosen.weights, beyond ? next.bias : chosen.bias, beyond ? next.out : chosen.out,
                      beyond ? next.scale : chosen.scale, beyond ? next.rows : chosen.rows};
        }
    }
    tile.addends = product.addends;
    tile.first_row = index * TILE_ROWS;
    tile.rows = tile.of[0].rows;
    return tile;
}

// Bytes from the start of a stack of matrices.
DEVICE u64 row_offset(const Tile& tile, u32 expert, u32 row) { return ((u64)expert * tile.rows + row) * ROW_BYTES; }

// Rows of the input that meet the same weights. A tile may be empty.
struct TokenTile {
    u32 expert, first, count;
    const u32* order;

    // Those past the end repeat the last.
    __device__ u32 output(u32 i) const { return ROUTING == Grouped ? order[first + least_of(i, count - 1)] : first + least_of(i, count - 1); }
    __device__ u32 input(u32 i) const { return output(i) / SHARING; }
};

template <u32 TILE> DEVICE u32 token_tiles(u32 tokens) {
    if constexpr (ROUTING == Grouped) return most_tiles(tokens * CHOSEN, TILE);
    return ROUTING == Indexed || ROUTING == Choosing ? tokens * CHOSEN : (tokens - 1) / TILE + 1;
}

// Unless the product is unrouted, this comes after `wait_for_inputs`. The whole warp takes part.
template <u32 TILE> DEVICE TokenTile locate_tokens(const Routes& routes, u32 index, u32 tokens) {
    if constexpr (ROUTING == Grouped) {
        [[maybe_unused]] ExpertTile tile = routes.tiles[index];
        return {tile.expert, tile.first, tile.count, routes.order};
    } else if constexpr (ROUTING == Indexed) {
        return {routes.chosen[index], index, 1};
    } else if constexpr (ROUTING == Choosing) {
        if (index % CHOSEN == 0 && blockIdx.x == 0 && threadIdx.x < WARP) store_route(routes, index / CHOSEN);
        return {choose_expert(routes, index), index, 1};
    } else {
        return {0, index * TILE, TILE == 1 ? 1 : least_of(TILE, tokens - index * TILE)};
    }
}

typedef Pack<float, MATRICES> PerMatrix;

// These take a row that exists.
DEVICE PerMatrix load_biases(const Tile& tile, u32 expert, u32 row) {
    if constexpr (EXPERT_BIASES) row += expert * tile.rows;
    PerMatrix biases;
    UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
        biases.at[matrix] = tile.of[matrix].bias ? tile.of[matrix].bias[row] : 0.0f;
    }
    return biases;
}

DEVICE PerMatrix load_scales(const Tile& tile, u32 expert, u32 row) {
    PerMatrix scales;
    UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
#if FP8 && !BLOCKED
        scales.at[matrix] = *scales_of(tile.of[matrix].weights + row_offset(tile, expert, row));
#else
        scales.at[matrix] = 1.0f;
#endif
    }
    return scales;
}

DEVICE float load_residual(const Tile& tile, u64 token, u32 row) {
    if constexpr (ROUTING == Mixed) return tile.addends.at(token, tile.rows, row);
    return FINISH == Residual ? tile.addends.residual[token * tile.rows + row] : 0.0f;
}

// What a row's sums still need. They are apart from `store` so that a kernel can ask for them early, and are applied
// only there, since arithmetic would wait for their loads.
struct RowTerms {
    PerMatrix scales, biases;
    float residual;
};

DEVICE RowTerms load_terms(const Tile& tile, u32 expert, u64 token, u32 row) {
    // Where there is no scale for each row, this keeps the compiler sure that it is one.
    RowTerms terms = {FP8 ? PerMatrix{} : load_scales(tile, expert, row)};
    if (row < tile.rows) terms = {load_scales(tile, expert, row), load_biases(tile, expert, row), load_residual(tile, token, row)};
    return terms;
}

// The biases of a token's experts, each times its share.
DEVICE PerMatrix mix_biases(const Tile& tile, const Routes& routes, u64 token, u32 row) {
    PerMatrix sum = {};
    UNROLL for (u32 slot = 0; slot < CHOSEN; slot++) {
        sum.at[0] += routes.shares[token * CHOSEN + slot] * load_biases(tile, routes.chosen[token * CHOSEN + slot], row).at[0];
    }
    return sum;
}

// `step` is what the token's input was divided by.
DEVICE float finished(const Tile& tile, PerMatrix sums, float step, RowTerms terms) {
    UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
        sums.at[matrix] = sums.at[matrix] * (tile.of[matrix].scale * terms.scales.at[matrix] * step) + terms.biases.at[matrix];
    }
    if constexpr (FINISH == Activate) return activate<ACTIVATION>(sums.at[0]);
    if constexpr (FINISH == Gate) return gated<ACTIVATION>(sums.at[0], sums.at[MATRICES - 1]);
    return FINISH == Residual || ROUTING == Mixed ? sums.at[0] + terms.residual : sums.at[0];
}

DEVICE void store(const Tile& tile, u64 token, u32 row, PerMatrix sums, float step, RowTerms terms) {
    if (row < tile.rows) tile.of[0].out[token * tile.rows + row] = round_to<OUTPUT>(finished(tile, sums, step, terms));
}
