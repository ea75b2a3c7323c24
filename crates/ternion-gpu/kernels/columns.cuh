// The width of a product's input. Defines: COLS, COLUMN_MULTIPLE.

// Each row of a matrix, and of a prepared input, is padded with zero bits to this.
constexpr u32 PADDED_COLS = div_ceil(COLS, COLUMN_MULTIPLE) * COLUMN_MULTIPLE;

// Goes with each row of a prepared input.
struct Prepared {
    float step;
    // Weights are stored plus one, so a sum over their codes is too large by the sum of the input's.
    int code_sum;
};
