// The mean of each row. Each of a token's heads is a row.

KERNEL(THREADS) row_mean(const float* x, float* out, u32 tokens, u32 heads) {
    u64 rows = (u64)tokens * heads;
    wait_for_inputs();
    FOR_EACH_TEAM_ROW(row, rows) {
        float mean = Row<float>(x + row * COLS, row < rows).mean();
        if (row < rows && threadIdx.x % TEAM == 0) out[row] = mean;
    }
}
