// Sums of a row's parts, by several sets of shares. A thread takes one column in SETS_EACH sets, so that it loads its parts once.
// Defines: PARTS, COLS, SETS, and SETS_EACH, which divides that.

KERNEL(256) weighted_sums(const float* x, const float* shares, float* out, u32 rows, u32 x_stride, u32 shares_stride) {
    constexpr u32 TURNS = SETS / SETS_EACH;
    // A vector is a table of weights, which was last read a whole step ago.
    if (x_stride == 0) FOR_EACH_ELEMENT(line, div_ceil(PARTS * COLS, 32)) prefetch(x + 32 * line);
    wait_for_inputs();
    FOR_EACH_ELEMENT(at, (u64)rows * TURNS * COLS) {
        u64 row = at / COLS / TURNS;
        u32 col = at % COLS, first_set = at / COLS % TURNS * SETS_EACH;
        float sums[SETS_EACH] = {};
        _Pragma("unroll 20") for (u32 part = 0; part < PARTS; part++) {
            float term = x[row * x_stride + part * COLS + col];
            UNROLL for (u32 set = 0; set < SETS_EACH; set++) sums[set] += term * shares[row * shares_stride + (first_set + set) * PARTS + part];
        }
        UNROLL for (u32 set = 0; set < SETS_EACH; set++) out[(row * SETS + first_set + set) * COLS + col] = sums[set];
    }
}
