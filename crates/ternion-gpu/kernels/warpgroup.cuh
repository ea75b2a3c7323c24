// Hopper's matrix instructions, which four warps issue together and which run behind their backs. The sums are in
// registers as in `tensor_core.cuh`, each warp with 16 rows of its own. B is a `Swizzled` in shared memory, and A is
// either.

// For a `Swizzled` from this row and chunk on. The row is a multiple of eight, and each next eight lie `stride` rows on.
template <class B> DEVICE u64 describe(B b, u32 row, u32 chunk, u32 stride = 8) {
    // In 16-byte units: the start, the way to the next panel, and the way to the next eight rows. Then the swizzle.
    u32 low = b.start / 16 + ((chunk / 8 * B::PANEL + row * B::ROW) / 16 + chunk % 8 + (B::PANEL / 16 << 16));
    return low | (u64)(stride * B::ROW / 16 | 1 << 30) << 32;
}

// The operands for so many fragments: the sums, and after them A and B, with A in registers or described.
#define SUMS_2 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SUMS_4 SUMS_2 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_8 SUMS_4 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_10 SUMS_8 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUMS_16 SUMS_10 ", %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_24 SUMS_16 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_32 SUMS_24 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define HELD_2 "{%8, %9, %10, %11}, %12"
#define HELD_4 "{%16, %17, %18, %19}, %20"
#define HELD_8 "{%32, %33, %34, %35}, %36"
#define HELD_10 "{%40, %41, %42, %43}, %44"
#define HELD_16 "{%64, %65, %66, %67}, %68"
#define HELD_24 "{%96, %97, %98, %99}, %100"
#define HELD_32 "{%128, %129, %130, %131}, %132"
#define DESCRIBED_2 "%8, %9"
#define DESCRIBED_4 "%16, %17"
#define DESCRIBED_8 "%32, %33"
#define DESCRIBED_10 "%40, %41"
#define DESCRIBED_16 "%64, %65"
#define DESCRIBED_24 "%96, %97"
#define DESCRIBED_32 "%128, %129"
#define BIND_HELD "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w)
#define BIND_DESCRIBED "l"(a)
#define BIND_1(c, j) c(sums[j][0]), c(sums[j][1]), c(sums[j][2]), c(sums[j][3])
#define BIND_2(c, j) BIND_1(c, j), BIND_1(c, j + 1)
#define BIND_4(c, j) BIND_2(c, j), BIND_2(c, j + 2)
#define BIND_8(c, j) BIND_4(c, j), BIND_4(c, j + 4)
#define BIND_10(c, j) BIND_8(c, j), BIND_2(c, j + 8)
#define BIND_16(c, j) BIND_8(c, j), BIND_8(c, j + 8)
#define BIND_24(c, j) BIND_16(c, j), BIND_8(c, j + 16)
#define BIND_32(c, j) BIND_16(c, j), BIND_16(c, j + 16)
#define ISSUE(count, shape, a, c, rest)                                                                       \
    if constexpr (FRAGMENTS == count)                                                                         \
        asm volatile("wgmma.mma_async.sync.aligned.m64" shape " {" SUMS_##count "}, " a##_##count ", " rest ";" \
                     : BIND_##count(c, 0) : BIND_##a, "l"(b));
#define ISSUE_ANY(types, a, c, rest)                                                                                  \
    static_assert(FRAGMENTS == 2 || FRAGMENTS == 4 || FRAGMENTS == 10 || (FRAGMENTS % 8 == 0 && FRAGMENTS <= 32));    \
    ISSUE(2, "n16" types, a, c, rest) ISSUE(4, "n32" types, a, c, rest) ISSUE(8, "n64" types, a, c, rest)             \
    ISSUE(10, "n80" types, a, c, rest) ISSUE(16, "n128" types, a, c, rest) ISSUE(24, "n192" types, a, c, rest)        \
    ISSUE(32, "n256" types, a, c, rest)

// Adds to the first FRAGMENTS fragments of sums. A row of B is a column of the product, unless it is TRANSPOSED.
// Unless it ADDS, it overwrites the sums.
template <class T, u32 FRAGMENTS, bool ADDS = true, bool TRANSPOSED = false, class Total>
DEVICE void warpgroup_mma(Total (*sums)[4], uint4 a, u64 b) {
    if constexpr (same_type<T, i8>) {
        // Ternary codes are at most 3, so they can pass as signed. NVRTC before 12.4 refuses a mix of signs.
        ISSUE_ANY("k32.s32.s8.s8", HELD, "+r", "1")
    } else if constexpr (!ADDS) {
        ISSUE_ANY("k16.f32.f16.f16", HELD, "=f", "0, 1, 1, 0")
    } else if constexpr (TRANSPOSED) {
        ISSUE_ANY("k16.f32.f16.f16", HELD, "+f", "1, 1, 1, 1")
    } else {
        ISSUE_ANY("k16.f32.f16.f16", HELD, "+f", "1, 1, 1, 0")
    }
}

// Likewise with A described.
template <class T, u32 FRAGMENTS, bool ADDS = true> DEVICE void warpgroup_mma(float (*sums)[4], u64 a, u64 b) {
    if constexpr (same_type<T, e4m3> && !ADDS) {
        ISSUE_ANY("k32.f32.e4m3.e4m3", DESCRIBED, "=f", "0, 1, 1")
    } else if constexpr (same_type<T, e4m3>) {
        ISSUE_ANY("k32.f32.e4m3.e4m3", DESCRIBED, "+f", "1, 1, 1")
    } else if constexpr (same_type<T, bf16>) {
        ISSUE_ANY("k16.f32.bf16.bf16", DESCRIBED, "+f", "1, 1, 1, 0, 0")
    } else {
        ISSUE_ANY("k16.f32.f16.f16", DESCRIBED, "+f", "1, 1, 1, 0, 0")
    }
}

// Comes between writing registers and the instructions that read them.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void end_product_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <u32 PENDING> DEVICE void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// Comes between a thread's copies to shared memory and the barrier before they are multiplied.
DEVICE void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The compiler does not know that the instructions outlast their statement, and must not move a use of these past it.
DEVICE void hold(float& sum) { asm volatile("" : "+f"(sum) :: "memory"); }
DEVICE void hold(int& sum) { asm volatile("" : "+r"(sum) :: "memory"); }
DEVICE void hold(u32& word) { asm volatile("" : "+r"(word) :: "memory"); }
DEVICE void hold(uint4& words) { hold(words.x), hold(words.y), hold(words.z), hold(words.w); }
template <class T, u32 N> DEVICE void hold(T (&all)[N]) { UNROLL for (u32 i = 0; i < N; i++) hold(all[i]); }

// A warpgroup gives up registers, or waits until it can have more.
template <u32 COUNT> DEVICE void keep_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT)); }
template <u32 COUNT> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }
