// Layer normalization if `centred`, and RMS normalization if not. The weight and the bias may each be null.
// Defines: INPUT, WEIGHT, BIAS, OUTPUT.

KERNEL(THREADS) normalize(const INPUT* x, const WEIGHT* weights, const BIAS* biases, OUTPUT* out, u32 rows, u32 centred,
                          float eps) {
    wait_for_inputs();
    Row<WEIGHT> weight(weights, weights != nullptr);
    Row<BIAS> bias(biases, biases != nullptr);
    FOR_EACH_TEAM_ROW(row, rows) {
        Normalized<INPUT> normalized({x + row * COLS, row < rows}, centred, eps);
        if (row >= rows) continue;
        FOR_EACH_QUAD(i) {
            Quad result = weigh(normalized[i], weight, i), shift = bias[i];
            FOR_EACH_OF_QUAD(j) result.at[j] += shift.at[j];
            store_quad(out + row * COLS, i, result);
        }
    }
}
