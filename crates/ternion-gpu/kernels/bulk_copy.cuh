// The copy engine of sm_90 and later, which reports to the barriers of `ring.cuh`.

// What the driver encodes of a matrix of bytes, and of the boxes that it is copied in. Bytes outside it read as zeros.
struct alignas(64) TensorMap { u64 words[16]; };

// Comes between initializing barriers and the block's or the cluster's barrier before they are used.
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory"); }

// True in one lane. Unlike a comparison, it tells the compiler that there is no other.
DEVICE bool is_elected() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }

// Starts to copy the box at this byte and row, to the same place and barrier in each of the cluster's BLOCKS.
template <u32 BLOCKS = 1> DEVICE void start_box_copy(Shared to, const TensorMap& map, u32 byte, u32 row, Barrier done) {
#define COPY "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS "r"(to), "l"(&map), "r"(byte), "r"(row), "r"(done.at)
    if constexpr (BLOCKS == 1) asm volatile(COPY " [%0], [%1, {%2, %3}], [%4];" :: OPERANDS : "memory");
    else asm volatile(COPY ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" :: OPERANDS, "h"((u16)((1 << BLOCKS) - 1)) : "memory");
#undef COPY
#undef OPERANDS
}

// Starts to copy a run of whole 16-byte chunks. They are read once, so they are the first to leave L2.
DEVICE void start_bulk_copy(Shared to, const void* from, u32 bytes, Barrier done) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 :: "r"(to), "l"(from), "r"(bytes), "r"(done.at), "l"(policy) : "memory");
}
