// Products on the tensor cores that are as exact as f32's. A number is the sum of two f16s, high and low, and a product
// takes three instructions. Callers scale their numbers into f16's range.

struct Halves { u32 high, low; };

// Of two neighbours.
DEVICE Halves halves_of(float first, float second) {
    u32 high = pack_f16(first, second);
    return {high, pack_f16(first - to_float(f16{(u16)high}), second - to_float(f16{(u16)(high >> 16)}))};
}

// 16 rows by 8 columns of sums.
typedef float Tile[4];

// 16 rows by 16 columns of a left factor.
struct Left { uint4 high, low; };

DEVICE Left left_of(const Tile& first, const Tile& second, float scale) {
    Halves x = halves_of(first[0] * scale, first[1] * scale), y = halves_of(first[2] * scale, first[3] * scale);
    Halves z = halves_of(second[0] * scale, second[1] * scale), w = halves_of(second[2] * scale, second[3] * scale);
    return {{x.high, y.high, z.high, w.high}, {x.low, y.low, z.low, w.low}};
}

// `right` has the high halves in x and y, and the low ones in z and w.
DEVICE void add_product(Tile& sums, const Left& left, uint4 right) {
    mma<f16>(sums, left.low, right.x, right.y);
    mma<f16>(sums, left.high, right.z, right.w);
    mma<f16>(sums, left.high, right.x, right.y);
}

// A power of two that brings the largest of a warp's numbers to between 2^8 and 2^9, and its inverse.
struct Scaling {
    float up, down;

    template <u32 COUNT> __device__ Scaling(const Tile (&tiles)[COUNT]) {
        float largest[4] = {0x1p-100f};
        UNROLL for (u32 i = 0; i < 4 * COUNT; i++) largest[i % 4] = fmaxf(largest[i % 4], fabsf(tiles[i / 4][i % 4]));
        u32 exponent = warp_max(__float_as_uint(fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])))) >> 23;
        up = __uint_as_float((127 + 8 + 127 - exponent) << 23), down = __uint_as_float((exponent - 8) << 23);
    }
};

// ROW_COUNT rows of WIDTH numbers in shared memory. Each row has its high halves, and then its low ones.
template <u32 ROW_COUNT, u32 WIDTH> struct HalvedRows : Swizzled<ROW_COUNT, WIDTH / 4> {
    static constexpr u32 LOW = WIDTH / 8;

    // Tiles and steps count 8 and 16 numbers.
    __device__ Left left(u32 row_step, u32 column_step) const {
        u32 lane = threadIdx.x % WARP, row = 16 * row_step + lane % 16, chunk = 2 * column_step + lane / 16;
        return {load_matrices<false>(this->at(row, chunk)), load_matrices<false>(this->at(row, LOW + chunk))};
    }

    // As a right factor whose rows become the product's columns.
    __device__ uint4 transposed(u32 row_tile, u32 column_step) const {
        u32 lane = threadIdx.x % WARP;
        return load_matrices<false>(this->at(8 * row_tile + lane % 8, lane / 16 * LOW + 2 * column_step + lane / 8 % 2));
    }

    __device__ uint4 right(u32 row_step, u32 column_tile) const {
        u32 lane = threadIdx.x % WARP;
        return load_matrices<true>(this->at(16 * row_step + lane % 16, lane / 16 * LOW + column_tile));
    }
};
