// NVIDIA's warp-level matrix instructions and asynchronous copies, from sm_80 on.
//
// In a fragment, lane 4g + t holds parts of rows g and g + 8 of A and of the sums, and of column g of B.
// Its sums are those of columns 2t and 2t + 1.

template <bool INTEGER> struct Accumulator { typedef float Type; };
template <> struct Accumulator<true> { typedef int Type; };

// 16 rows by 8 columns, over 32 bytes of each. With `i8`, A is unsigned bytes and B is signed ones.
template <class T, class Total> DEVICE void mma(Total (&sums)[4], uint4 a, u32 b0, u32 b1) {
#define MMA(instruction, total)                                                                             \
    asm("mma.sync.aligned." instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3])                                    \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
    if constexpr (same_type<T, i8>) {
        MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r");
    } else if constexpr (same_type<T, e4m3>) {
        MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
    } else if constexpr (same_type<T, bf16>) {
        MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
    } else {
        MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
    }
#undef MMA
}

DEVICE u32 pack_f16(float low, float high) {
    u32 both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

// A place in shared memory. Unlike a pointer, it is never converted, which in an inner loop costs more than the load.
typedef u32 Shared;

// Keeps the compiler from computing `value` again wherever it is used, which it would to save one register.
DEVICE u32 kept(u32 value) { asm volatile("" : "+r"(value)); return value; }
template <class T> DEVICE const T* kept(const T* pointer) { asm volatile("" : "+l"(pointer)); return pointer; }

// The block's dynamic shared memory. The launch has asked for 1,024 bytes more than it needs.
struct AlignedShared {
    char* pointer;
    Shared start;

    __device__ AlignedShared() {
        extern __shared__ char shared[];
        u32 unaligned = __cvta_generic_to_shared(shared);
        start = kept((unaligned + 1023) & ~1023u);
        pointer = shared + (start - unaligned);
    }
};

// Rows of 16-byte chunks, in panels eight chunks wide. Each is stored at its index xor its row's, so that the eight rows
// of a matrix lie in different banks. This is the layout that warpgroup instructions call the 128-byte swizzle.
template <u32 ROW_COUNT, u32 CHUNK_COUNT> struct Swizzled {
    static constexpr u32 ROW = 128, PANEL = ROW_COUNT * ROW, BYTES = div_ceil(CHUNK_COUNT, 8) * PANEL;
    // A multiple of 1,024.
    Shared start;

    __device__ Shared at(u32 row, u32 chunk) const { return start + chunk / 8 * PANEL + row * ROW + (chunk ^ row) % 8 * 16; }
};

// A barrier for one `team` of so many warps alone. The block's own is number zero.
template <u32 MEMBERS> DEVICE void sync_team_of_warps(u32 team) {
    asm volatile("bar.sync %0, %1;" :: "r"(1 + team), "n"(MEMBERS * WARP) : "memory");
}

template <u32 WORDS> DEVICE void load_shared(u32* to, Shared from) {
    if constexpr (WORDS == 1) asm volatile("ld.shared.u32 %0, [%1];" : "=r"(to[0]) : "r"(from) : "memory");
    if constexpr (WORDS == 2) asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "r"(from) : "memory");
    if constexpr (WORDS == 3) UNROLL for (u32 i = 0; i < 3; i++) load_shared<1>(to + i, from + 4 * i);
    if constexpr (WORDS >= 4) {
        asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(from) : "memory");
        load_shared<WORDS - 4>(to + 4, from + 16);
    }
}

// A load that is not wanted leaves `to` as it is.
DEVICE void load_shared_if(uint4& to, Shared from, bool wanted) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.shared.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w) : "r"(from), "r"((u32)wanted) : "memory");
}

DEVICE void store_shared(Shared to, const u32 (&words)[4]) {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" :: "r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lanes 8m to 8m + 7 name the rows of matrix m.
template <bool TRANSPOSED> DEVICE uint4 load_matrices(Shared row) {
    uint4 m;
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(row) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(row) : "memory");
    }
    return m;
}

// Starts to copy 4 or 16 bytes to shared memory, or to write zeros there without reading if the source does not exist.
template <u32 BYTES> DEVICE void start_copy_or_zero(Shared to, const void* from, bool exists) {
#define COPY(cache) \
    asm volatile("cp.async." cache ".shared.global.L2::128B [%0], [%1], %2, %3;" :: "r"(to), "l"(from), "n"(BYTES), "r"(exists ? BYTES : 0) : "memory")
    if constexpr (BYTES == 16) COPY("cg");
    else COPY("ca");
#undef COPY
}

// Starts to copy 16 bytes to shared memory if they are wanted, with no branch.
DEVICE void start_copy(Shared to, const void* from, bool wanted) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global.L2::256B [%0], [%1], 16; }"
                 :: "r"(to), "l"(from), "r"((u32)wanted) : "memory");
}

DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's groups are unfinished.
template <u32 PENDING> DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }

// These have no branch, which would keep the compiler from mixing the work for one with that for the next. They stay
// in their order. A load that is not wanted gives zero.
DEVICE void store_if(float* to, float value, bool wanted) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%0], %1; }" :: "l"(to), "f"(value), "r"((u32)wanted));
}

DEVICE void store_if(bf16* to, float value, bool wanted) {
    asm volatile("{ .reg .pred p; .reg .b16 narrow; setp.ne.u32 p, %2, 0; cvt.rn.bf16.f32 narrow, %1; @p st.global.b16 [%0], narrow; }"
                 :: "l"(to), "f"(value), "r"((u32)wanted));
}

template <class T> DEVICE T load_if(const T* from, bool wanted) {
    u32 word = 0;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; }" : "+r"(word) : "l"(from), "r"((u32)wanted));
    if constexpr (same_type<T, float>) return __uint_as_float(word);
    else return word;
}

// Tells the compiler that all lanes have the same `value`, so that it needs one register for the warp.
DEVICE u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }
DEVICE u32 warp_index() { return uniform(threadIdx.x / WARP); }
