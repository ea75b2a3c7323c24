// AMD's matrix instructions, each of which takes a whole wave: WMMA on gfx11 and gfx12 with 32 lanes, and MFMA on CDNA with 64.
// One multiplies 16 rows by 16 columns, over a *span* of the elements of each. Defines: WAVE, its lanes.
//
// A wave is divided into groups of 16 lanes. Lane r of every group holds row r of A and column r of B: the whole span on gfx11,
// and elsewhere its group's share of it. It also holds its group's share of the sums of column r.

constexpr u32 FRAGMENT = 16, LANE_GROUPS = WAVE / FRAGMENT, SUMS = FRAGMENT / LANE_GROUPS;

DEVICE u32 lane_in_group() { return threadIdx.x % FRAGMENT; }
DEVICE u32 group_of_lane() { return threadIdx.x / FRAGMENT % LANE_GROUPS; }

#ifdef __GFX11__
constexpr u32 SPAN_SHARES = 1;
DEVICE u32 row_of_sum(u32 i) { return 2 * i + group_of_lane(); }
// Where the sum of a row ends up in the operand that `operand_from_sums` makes.
DEVICE u32 element_of_row(u32 row) { return row % 2 * 8 + row / 2; }
#else
constexpr u32 SPAN_SHARES = LANE_GROUPS;
DEVICE u32 row_of_sum(u32 i) { return SUMS * group_of_lane() + i; }
DEVICE u32 element_of_row(u32 row) { return row; }
#endif

template <class T> constexpr u32 SPAN = WAVE == 64 && sizeof(T) == 1 ? 32 : 16;
// The elements of a span that a lane holds, and the first of them.
template <class T> constexpr u32 DEPTH = SPAN<T> / SPAN_SHARES;
template <class T> DEVICE u32 first_element() { return group_of_lane() % SPAN_SHARES * DEPTH<T>; }

template <class T, u32 N> using Vector = T __attribute__((ext_vector_type(N)));
// Sixteen bytes on their way to the LDS. The compiler would keep an array of structs on the stack.
typedef Vector<u32, 4> Chunk;
typedef Vector<float, SUMS> FloatSums;
typedef Vector<int, SUMS> IntegerSums;

template <class T> using Operand = Pack<T, DEPTH<T>>;

// `span` is of this lane's row or column, and is aligned to 16 bytes.
template <class T> DEVICE Operand<T> load_operand(const void* span) {
    return *(const Operand<T>*)((const T*)span + first_element<T>());
}

template <class Bits, class T> DEVICE Bits bits_as(T operand) { return __builtin_bit_cast(Bits, operand); }
typedef Vector<_Float16, DEPTH<f16>> F16Bits;
typedef Vector<short, DEPTH<bf16>> Bf16Bits;

#if WAVE == 64
DEVICE void multiply_add(FloatSums& sums, Operand<f16> a, Operand<f16> b) {
    sums = __builtin_amdgcn_mfma_f32_16x16x16f16(bits_as<F16Bits>(a), bits_as<F16Bits>(b), sums, 0, 0, 0);
}

DEVICE void multiply_add(FloatSums& sums, Operand<bf16> a, Operand<bf16> b) {
    sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bits_as<Bf16Bits>(a), bits_as<Bf16Bits>(b), sums, 0, 0, 0);
}

DEVICE void multiply_add(IntegerSums& sums, Operand<i8> a, Operand<i8> b) {
    sums = __builtin_amdgcn_mfma_i32_16x16x32_i8(bits_as<long>(a), bits_as<long>(b), sums, 0, 0, 0);
}
#else
#ifdef __GFX12__
#define WMMA(types) __builtin_amdgcn_wmma_##types##_w32_gfx12
#else
#define WMMA(types) __builtin_amdgcn_wmma_##types##_w32
#endif

DEVICE void multiply_add(FloatSums& sums, Operand<f16> a, Operand<f16> b) {
    sums = WMMA(f32_16x16x16_f16)(bits_as<F16Bits>(a), bits_as<F16Bits>(b), sums);
}

DEVICE void multiply_add(FloatSums& sums, Operand<bf16> a, Operand<bf16> b) {
    sums = WMMA(f32_16x16x16_bf16)(bits_as<Bf16Bits>(a), bits_as<Bf16Bits>(b), sums);
}

DEVICE void multiply_add(IntegerSums& sums, Operand<i8> a, Operand<i8> b) {
    typedef Vector<int, DEPTH<i8> / 4> Bits;
    sums = WMMA(i32_16x16x16_iu8)(true, bits_as<Bits>(a), true, bits_as<Bits>(b), sums, false);
}
#endif

// Every lane gets the result of the lanes that share its column.
template <class Combine> DEVICE float column_reduce(float value, Combine combine) {
    value = combine(value, from_lane_xor(value, FRAGMENT));
    if constexpr (WAVE == 64) {
        int other_warp = __builtin_amdgcn_ds_bpermute(4 * (threadIdx.x % WAVE ^ WARP), bits_as<int>(value));
        value = combine(value, bits_as<float>(other_warp));
    }
    return value;
}

// One product's sums as the next one's B.
DEVICE Operand<f16> operand_from_sums(FloatSums sums) {
    Pack<f16, SUMS> mine;
    UNROLL for (u32 i = 0; i < SUMS; i++) mine.at[i] = round_to_f16(sums[i]);
#ifdef __GFX11__
    Chunk own = bits_as<Chunk>(mine), theirs = bits_as<Chunk>(from_lane_xor(mine, FRAGMENT));
    Chunk both[2] = {group_of_lane() ? theirs : own, group_of_lane() ? own : theirs};
    return __builtin_bit_cast(Operand<f16>, both);
#else
    return mine;
#endif
}
