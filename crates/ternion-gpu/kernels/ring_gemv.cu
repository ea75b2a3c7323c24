// A chain of products, in tiles of up to eight tokens, with weights of any packed or 16-bit layout, on tensor cores.
//
// Such a product is bound by memory, which would idle while one kernel ends and the next reads its input. So a block stays
// on each multiprocessor for several products, the LINKS, and one of its warps keeps a ring of stages filled with their weights,
// however far the others have got. Those share out each stage's columns, and the finishers add up their sums and store them.
// Blocks wait for one another between links, and for their adapters, so the launch of such a chain is cooperative.
//
// Each link has the files from `ring_link.cuh` on in a namespace of its own. FOR_EACH_LINK(X) is X(0) X(1) and so on.

#define FIELD(n) part_##n::Link of_##n;
#define MULTIPLY(n) part_##n::multiply_link(links.of_##n, n, chain);
#define FINISH_LINK(n) part_##n::finish_link(links.of_##n, n, chain);
#define FETCH(n) part_##n::fetch_link(links.of_##n, n, chain);

struct Links { FOR_EACH_LINK(FIELD) };
static_assert(LINKS <= MOST_LINKS);

// The bound is more threads than the block has, which leaves registers for the attention that runs between two chains.
KERNEL(1024) ring_gemv(const __grid_constant__ Links links, u32* counters, u64 afters) {
    Chain chain = {counters, afters};
    chain.init(FILLERS);
#if __CUDA_ARCH__ >= 900
    publish_barriers();
#endif
    __syncthreads();
    if (u32 warp = warp_index(); warp < WARPS) {
        FOR_EACH_LINK(MULTIPLY)
    } else if (warp < WARPS + FINISHERS) {
        FOR_EACH_LINK(FINISH_LINK)
    } else {
        FOR_EACH_LINK(FETCH)
        end_copy_group(), wait_for_copies<0>();
        chain.leave();
    }
}
