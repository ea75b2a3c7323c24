// What the product kernels share: segments, and what becomes of their sums. Defines: COLS, FINISH, ACTIVATION.
//
// Each row of a matrix, and of a prepared input, is padded with zero bits to PADDED_COLS.

enum Finish { Store, Gate, Residual };

constexpr u32 PADDED_COLS = div_ceil(COLS, COLUMN_MULTIPLE) * COLUMN_MULTIPLE;
// A gate needs the same rows of two matrices together.
constexpr u32 MATRICES = FINISH == Gate ? 2 : 1;

struct Segment {
    const char* weights;
    const float* bias;
    float* out;
    float scale;
    u32 rows;
};

struct Product {
    Segment segments[4];
    const float* residual;
};

// A run of weight rows within one segment. Those at or past `rows` do not exist.
struct Tile {
    Segment of[MATRICES];
    const float* residual;
    u32 first_row;
    u32 rows;
};

// Tiles are counted through the segments in turn, and none straddles two.
template <u32 TILE_ROWS> DEVICE Tile locate(const Product& product, u32 index) {
    Tile tile;
    UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) tile.of[matrix] = product.segments[matrix];
    if constexpr (FINISH == Store) {
        // Field by field, since choosing between whole segments would copy the parameters to local memory.
        Segment& chosen = tile.of[0];
        UNROLL for (u32 later = 1; later < 4; later++) {
            u32 tiles = div_ceil(chosen.rows, TILE_ROWS);
            bool beyond = index >= tiles;
            [[maybe_unused]] const Segment& next = product.segments[later];
            index -= beyond ? tiles : 0;
            chosen = {beyond ? next.weights : chosen.weights, beyond ? next.bias : chosen.bias, beyond ? next.out : chosen.out,
                      beyond ? next.scale : chosen.scale, beyond ? next.rows : chosen.rows};
        }
    }
    tile.residual = product.residual;
    tile.first_row = index * TILE_ROWS;
    tile.rows = tile.of[0].rows;
    return tile;
}

typedef Pack<float, MATRICES> PerMatrix;

// The biases and the residual. They are apart from `store` so that a kernel can ask for them early.
DEVICE PerMatrix load_addends(const Tile& tile, u64 token, u32 row) {
    PerMatrix addends = {};
    if (row >= tile.rows) return addends;
    UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
        if (tile.of[matrix].bias) addends.at[matrix] = tile.of[matrix].bias[row];
    }
    if constexpr (FINISH == Residual) addends.at[0] += tile.residual[token * tile.rows + row];
    return addends;
}

// `step` is what the token's input was divided by.
DEVICE void store(const Tile& tile, u64 token, u32 row, PerMatrix sums, float step, PerMatrix addends) {
    if (row >= tile.rows) return;
    UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
        sums.at[matrix] = sums.at[matrix] * (tile.of[matrix].scale * step) + addends.at[matrix];
    }
    float result = FINISH == Gate ? activate<ACTIVATION>(sums.at[0]) * sums.at[MATRICES - 1] : sums.at[0];
    tile.of[0].out[token * tile.rows + row] = result;
}

// Goes with each row of a prepared input.
struct Prepared {
    float step;
    // Weights are stored plus one, so a sum over their codes is too large by the sum of the input's.
    int code_sum;
};
