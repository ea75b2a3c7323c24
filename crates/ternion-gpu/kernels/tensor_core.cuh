// NVIDIA's warp-level matrix instructions and asynchronous copies, from sm_80 on.
//
// In a fragment, lane 4g + t holds parts of rows g and g + 8 of A and of the sums, and of column g of B.
// Its sums are those of columns 2t and 2t + 1.

// 16 rows by 8 columns, over 32 bytes of each. With `ternary`, A is unsigned bytes and B is signed ones.
template <class T, class Total> DEVICE void mma(Total (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(instruction, total)                                                                             \
    asm("mma.sync.aligned." instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3])                                    \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
    if constexpr (same_type<T, ternary>) {
        MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r");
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

// Four 8x8 matrices of 16-bit elements. Lanes 8m to 8m + 7 point at the rows of matrix m, in shared memory.
template <bool TRANSPOSED> DEVICE uint4 load_matrices(const void* row) {
    uint4 m;
    u32 address = __cvta_generic_to_shared(row);
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(address) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(address) : "memory");
    }
    return m;
}

// Starts to copy 16 bytes to shared memory, or to write zeros there without reading if the source does not exist.
DEVICE void start_copy(void* to, const void* from, bool exists) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :: "r"((u32)__cvta_generic_to_shared(to)), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

// Likewise for a value of four or eight bytes.
template <class T> DEVICE void start_small_copy(T* to, const T* from, bool exists) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"((u32)__cvta_generic_to_shared(to)), "l"(from), "n"(sizeof(T)), "r"(exists ? (u32)sizeof(T) : 0) : "memory");
}

DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's groups are unfinished.
template <u32 PENDING> DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }
