// Sums down the columns of rows that lie `stride` apart, in a fixed order. Each row of the grid takes a share of the
// rows and writes one row of `out`, which a second launch then adds up. A block takes `columns` columns at a time, a
// power of two. The sums are doubles, so that millions of rows add up. Defines: THREADS, OUTPUT.

KERNEL(THREADS) column_sum(const float* x, OUTPUT* out, u32 rows, u32 width, u32 stride, u32 columns) {
    __shared__ double of_thread[THREADS];
    u32 lanes = THREADS / columns, lane = threadIdx.x / columns;
    wait_for_inputs();
    FOR_EACH_ROW(tile, div_ceil(width, columns)) {
        u64 column = tile * columns + threadIdx.x % columns;
        double sum = 0.0;
        if (column < width) {
            _Pragma("unroll 4") for (u64 row = blockIdx.y * lanes + lane; row < rows; row += gridDim.y * lanes) sum += x[row * stride + column];
        }
        __syncthreads();  // The last tile's sums have been read.
        of_thread[threadIdx.x] = sum;
        __syncthreads();
        if (lane > 0 || column >= width) continue;
        for (u32 other = 1; other < lanes; other++) sum += of_thread[other * columns + threadIdx.x];
        out[(u64)blockIdx.y * width + column] = round_to<OUTPUT>((float)sum);
    }
}
