// A ring of stages in shared memory, which one warp fills while others use them, and its barriers.

// A phase ends once its arrivals are in, with all the bytes that they announced.
struct Barrier {
    Shared at;

    __device__ void init(u32 arrivals) const { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(at), "r"(arrivals) : "memory"); }

    // A new barrier counts as having ended a phase of parity one.
    __device__ void wait(u32 parity) const {
#if __CUDA_ARCH__ >= 900
        asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" :: "r"(at), "r"(parity) : "memory");
#else
        asm volatile("{ .reg .pred p; AGAIN: mbarrier.test_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" :: "r"(at), "r"(parity) : "memory");
#endif
    }

    __device__ bool has_ended(u32 parity) const {
        u32 ended;
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }" : "=r"(ended) : "r"(at), "r"(parity) : "memory");
        return ended;
    }

    __device__ void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(at) : "memory"); }

    __device__ void arrive_and_expect(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(at), "r"(bytes) : "memory");
    }

    // The thread arrives once the copies that it has started are done.
    __device__ void arrive_after_copies() const { asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(at) : "memory"); }

    // The phase waits for them too, but the thread does not count as an arrival.
    __device__ void hold_for_copies() const { asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" :: "r"(at) : "memory"); }

    // The warp arrives once in each of the cluster's BLOCKS, with no branch.
    template <u32 BLOCKS> __device__ void arrive_as_warp(bool wanted = true) const {
        u32 lane = threadIdx.x % WARP, acts = wanted && lane < BLOCKS;
        if constexpr (BLOCKS == 1) {
            asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" :: "r"(at), "r"(acts) : "memory");
        } else {
            asm volatile("{ .reg .pred p; .reg .u32 there; setp.ne.u32 p, %1, 0; mapa.shared::cluster.u32 there, %0, %2;"
                         "@p mbarrier.arrive.shared::cluster.b64 _, [there]; }" :: "r"(at), "r"(acts), "r"(lane % BLOCKS) : "memory");
        }
    }
};

// A place in a ring of COUNT stages. Each has two barriers, which follow the last stage.
template <u32 COUNT, u32 BYTES> struct Ring {
    Shared start;
    // `lap` is a parity.
    u32 index = 0, lap = 0;

    __device__ Shared stage() const { return start + index * BYTES; }
    __device__ Barrier barrier(u32 number) const { return {start + COUNT * BYTES + 8 * number}; }
    __device__ Barrier filled() const { return barrier(index); }
    __device__ Barrier emptied() const { return barrier(COUNT + index); }
    __device__ void wait_until_filled() const { filled().wait(lap); }
    __device__ void wait_until_emptied() const { emptied().wait(lap ^ 1); }

    __device__ void advance() { lap ^= index == COUNT - 1, index = index == COUNT - 1 ? 0 : index + 1; }

    // The place up to COUNT stages back. In the first lap, those before the start count as filled.
    __device__ Ring before(u32 count) const { return {start, index < count ? index + COUNT - count : index - count, lap ^ (index < count)}; }

    // The block's first threads take part. They are given the arrivals that each barrier waits for.
    __device__ void init(u32 fillers, u32 emptiers) const {
        if (threadIdx.x < 2 * COUNT) barrier(threadIdx.x).init(threadIdx.x < COUNT ? fillers : emptiers);
    }
};
