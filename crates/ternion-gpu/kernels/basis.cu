// A change of basis. A block takes TILE columns of a row, which are whole blocks of the Hadamard transform, and does the
// butterflies in shared memory.

KERNEL(256) change_basis(const float* x, const float* order, const float* signs, float* out, u32 rows, u32 width,
                         u32 inputs, u32 block, float scale) {
    __shared__ float tile[TILE];
    wait_for_inputs();
    u32 tiles = div_ceil(width, TILE);
    FOR_EACH_ROW(task, (u64)rows * tiles) {
        u64 row = task / tiles;
        u32 first = task % tiles * TILE, count = least_of(TILE, width - first);
        __syncthreads();  // The last tile has been written out.
        for (u32 at = threadIdx.x; at < count; at += 256) {
            u32 col = first + at, source = order ? least_of((u32)order[col], inputs - 1) : col;
            tile[at] = x[row * inputs + source] * (signs ? signs[col] : 1.0f) * scale;
        }
        for (u32 half = 1; half < block; half *= 2) {
            __syncthreads();
            for (u32 pair = threadIdx.x; pair < count / 2; pair += 256) {
                u32 low = 2 * pair - (pair & (half - 1));
                float a = tile[low], b = tile[low + half];
                tile[low] = a + b, tile[low + half] = a - b;
            }
        }
        __syncthreads();
        for (u32 at = threadIdx.x; at < count; at += 256) out[row * width + first + at] = tile[at];
    }
}
