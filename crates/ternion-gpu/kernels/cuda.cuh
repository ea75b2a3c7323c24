// NVIDIA's side of what `hip.cuh` also defines.

// NVIDIA's compiler needs no such help.
template <class T> DEVICE void pin(T&) {}

template <class T> DEVICE T from_lane_xor(T value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE float to_float(f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}
DEVICE f16 round_to_f16(float x) {
    f16 narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
    return narrow;
}
// Good to a few units in the last place, in four instructions. A product's epilogue has no time for a true division.
DEVICE float logistic(float x) {
    float result = x * -1.4426950408889634f;
    asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
    return result;
}
// Four int8 codes as f16, each divided by 128 and multiplied by the f16 in the low half of `scale_bits`.
DEVICE uint2 widen_codes(u32 codes, u32 scale_bits) {
    // Under a high byte of 0x48, a biased code is 9 + code / 128 exactly.
    u32 biased = codes ^ 0x80808080, scales = __byte_perm(scale_bits, 0, 0x1010);
    auto widen = [=](u32 selector) {
        u32 pair = __byte_perm(biased, 0x48, selector);
        asm("sub.rn.f16x2 %0, %0, %1; mul.rn.f16x2 %0, %0, %2;" : "+r"(pair) : "r"(0x48804880), "r"(scales));
        return pair;
    };
    return {widen(0x4140), widen(0x4342)};
}
// Each of `bytes` is from 0 to LARGEST.
template <u32 LARGEST = 127> DEVICE int dot4(u32 bytes, u32 signed_bytes, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(bytes), "r"(signed_bytes));
    return sum;
}
// The bytes of `low` and `high` that the four bytes of `indices` name. Each is less than eight.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 indices) { return __byte_perm(low, high, __byte_perm(indices | indices >> 4, 0, 0x20)); }
// Weights are read once, so they skip L1. Being volatile keeps the loads ahead of wait_for_inputs.
DEVICE u32 load_weights(const u32* at) {
    u32 word;
    asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(word) : "l"(at));
    return word;
}
DEVICE uint2 load_weights(const uint2* at) {
    uint2 words;
    asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];" : "=r"(words.x), "=r"(words.y) : "l"(at));
    return words;
}
DEVICE uint4 load_weights(const uint4* at) {
    uint4 words;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "l"(at));
    return words;
}

DEVICE void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" :: "l"(at)); }

// Counts up to `last` and then from zero again, and returns the count before. It releases and acquires at once.
DEVICE u32 count_arrival(u32* count, u32 last) {
    u32 before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(count), "r"(last) : "memory");
    return before;
}

// One thread's fence after a barrier covers the stores of the whole block.
DEVICE void finish_stores() {}

// With dependent launch a kernel starts while earlier ones still run. Every kernel calls this before it reads what
// they write, and before it writes anything. For the same reason no activation pointer is __restrict__.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#if __CUDA_ARCH__ >= 900
// A barrier for the blocks of a cluster that have not ended.
DEVICE void sync_cluster() {
#if __CUDACC_VER_MAJOR__ >= 13
    // This orders shared memory alone. A full release would wait for a trip to L2.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#else
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

// A block's shared memory ends with it, so all wait here until the one that has been reading it is done.
DEVICE void leave_cluster(bool was_reading) {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    if (!was_reading) asm volatile("barrier.cluster.wait;" ::: "memory");
}
#endif

// Two floats as a pair of f16, and then a pair of what those leave over.
DEVICE uint2 f16_halves(float first, float second) {
    uint2 halves = {};
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(halves.x) : "f"(first), "f"(second));
    first -= to_float(f16{(u16)halves.x}), second -= to_float(f16{(u16)(halves.x >> 16)});
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(halves.y) : "f"(first), "f"(second));
#endif
    return halves;
}
