// AMD's wave-level matrix instructions, on gfx11 and gfx12 with 32 lanes: 16 rows by 16 columns, over 16 elements of each.
//
// Lane 16h + r holds row r of A and column r of B: all 16 elements on gfx11, and the eight from 8h on gfx12. It holds
// eight of the sums of column r.

constexpr u32 FRAGMENT = 16;

DEVICE u32 lane_in_half() { return threadIdx.x % FRAGMENT; }
DEVICE u32 half_of_lane() { return threadIdx.x / FRAGMENT % 2; }

#ifdef __GFX12__
constexpr u32 DEPTH = 8;
#define WMMA(types) __builtin_amdgcn_wmma_##types##_w32_gfx12
DEVICE u32 row_of_sum(u32 i) { return 8 * half_of_lane() + i; }
// Where the sum of a row ends up in the operand that `operand_from_sums` makes.
DEVICE u32 element_of_row(u32 row) { return row; }
#else
constexpr u32 DEPTH = 16;
#define WMMA(types) __builtin_amdgcn_wmma_##types##_w32
DEVICE u32 row_of_sum(u32 i) { return 2 * i + half_of_lane(); }
DEVICE u32 element_of_row(u32 row) { return row % 2 * 8 + row / 2; }
#endif

// The first of the DEPTH elements that this lane holds.
DEVICE u32 first_element() { return half_of_lane() * (FRAGMENT - DEPTH); }

template <class T, u32 N> using Vector = T __attribute__((ext_vector_type(N)));
// Sixteen bytes on their way to the LDS. The compiler would keep an array of structs on the stack.
typedef Vector<u32, 4> Chunk;
typedef Vector<float, 8> FloatSums;
typedef Vector<int, 8> IntegerSums;

template <class T> using Operand = Pack<T, DEPTH>;

// `elements` is the 16 of this lane's row or column, aligned to 16 bytes.
template <class T> DEVICE Operand<T> load_operand(const void* elements) {
    return *(const Operand<T>*)((const T*)elements + first_element());
}

DEVICE void wmma(FloatSums& sums, Operand<f16> a, Operand<f16> b) {
    typedef Vector<_Float16, DEPTH> Bits;
    sums = WMMA(f32_16x16x16_f16)(__builtin_bit_cast(Bits, a), __builtin_bit_cast(Bits, b), sums);
}

DEVICE void wmma(FloatSums& sums, Operand<bf16> a, Operand<bf16> b) {
    typedef Vector<short, DEPTH> Bits;
    sums = WMMA(f32_16x16x16_bf16)(__builtin_bit_cast(Bits, a), __builtin_bit_cast(Bits, b), sums);
}

DEVICE void wmma(IntegerSums& sums, Operand<i8> a, Operand<i8> b) {
    typedef Vector<int, DEPTH / 4> Bits;
    sums = WMMA(i32_16x16x16_iu8)(true, __builtin_bit_cast(Bits, a), true, __builtin_bit_cast(Bits, b), sums, false);
}

// One product's sums as the next one's B.
DEVICE Operand<f16> operand_from_sums(FloatSums sums) {
    Pack<f16, 8> mine, halves[DEPTH / 8];
    UNROLL for (u32 i = 0; i < 8; i++) mine.at[i] = round_to_f16(sums[i]);
    halves[0] = mine;
    if constexpr (DEPTH == 16) {
        Pack<f16, 8> other = from_lane_xor(mine, FRAGMENT);
        Chunk own = __builtin_bit_cast(Chunk, mine), theirs = __builtin_bit_cast(Chunk, other);
        halves[0] = __builtin_bit_cast(Pack<f16, 8>, half_of_lane() ? theirs : own);
        halves[DEPTH / 8 - 1] = __builtin_bit_cast(Pack<f16, 8>, half_of_lane() ? own : theirs);
    }
    return __builtin_bit_cast(Operand<f16>, halves);
}
