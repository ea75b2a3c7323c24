// What the links of `ring_gemv.cu` share: the block's warps, its shared memory, and the waits between links.
// Defines: GRID_BLOCKS; WARPS, which multiply; FINISHERS; STAGES; SHARED_BYTES; and the most that any link needs of STAGE_BYTES,
// SUMS_BYTES and INPUT_BYTES.

constexpr u32 THREADS = WARPS * WARP, FINISHER_THREADS = FINISHERS * WARP;
// Each link's counter has a line to itself.
constexpr u32 MOST_LINKS = 8, COUNTER_WORDS = 32;
// After the counters, each link has so many words for its blocks to post numbers in, and then a count of their readers.
constexpr u32 POSTED_WORDS = 128;

// One ring has the weights, and the other the warps' sums of a tile. Each is followed by its barriers.
typedef Ring<STAGES, STAGE_BYTES> Stages;
typedef Ring<2, SUMS_BYTES> SumsRing;
constexpr u32 SUMS_AT = STAGES * (STAGE_BYTES + 16), GATES_AT = SUMS_AT + 2 * (SUMS_BYTES + 16);
constexpr u32 INPUTS_AT = GATES_AT + 8 * MOST_LINKS, PANEL_SUMS_AT = INPUTS_AT + INPUT_BYTES;

template <class T> DEVICE T& shared_at(u32 offset) {
    extern __shared__ uint4 chunks[];
    return *(T*)((char*)chunks + offset);
}

DEVICE Shared place_of(const void* pointer) { return __cvta_generic_to_shared(pointer); }
DEVICE u32 finisher_thread() { return threadIdx.x - THREADS; }
DEVICE void sync_multipliers() { asm volatile("bar.sync 1, %0;" :: "n"(THREADS) : "memory"); }
DEVICE void sync_finishers() { asm volatile("bar.sync 2, %0;" :: "n"(FINISHER_THREADS) : "memory"); }

// A warp's place in the chain.
struct Chain {
    u32* counters;
    // Byte n is how many of the links before link n must be done in every block before it reads or writes a value.
    u64 afters;
    Stages stages = {place_of(&shared_at<char>(0))};
    SumsRing sums = {stages.start + SUMS_AT};

    __device__ u32 after(u32 link) const { return afters >> 8 * link & 255; }
    __device__ u32* posted(u32 link) const { return counters + (MOST_LINKS + 1 + link) * COUNTER_WORDS + link * POSTED_WORDS; }
    // Opens once, when so many links are done.
    __device__ Barrier gate(u32 links) const { return {stages.start + GATES_AT + 8 * links}; }
    template <class Sums> __device__ Sums& sums_at_hand() const { return shared_at<Sums>(SUMS_AT + sums.index * SUMS_BYTES); }

    // A finisher has read them.
    __device__ void release_sums() {
        sums.emptied().arrive();
        sums.advance();
    }

    // The first warps take part. Each lane arrives for itself, which costs nothing and lets racecheck follow.
    __device__ void init(u32 fillers) const {
        stages.init(fillers, THREADS);
        sums.init(THREADS, FINISHER_THREADS);
        if (threadIdx.x < MOST_LINKS) gate(threadIdx.x).init(1);
    }

    // For the next stage of a link. Each load and fence of the block queues behind the stages that are on their way, so those are no
    // more than keep memory busy. Until the link's gate opens they are fewer still, since they slow the very work that it waits for.
    // With `at_once`, the link's start is what holds things up, since it could fetch nothing early.
    __device__ void wait_for_room(u32 link, bool at_once) const {
        constexpr u32 FLYING_BYTES = 54 << 10, EARLY_BYTES = 16 << 10;
        stages.wait_until_emptied();
        u32 flying = at_once ? STAGES : greatest_of(div_ceil(FLYING_BYTES, STAGE_BYTES), 2);
        stages.before(least_of(STAGES, gate(after(link)).has_ended(0) ? flying : div_ceil(EARLY_BYTES, STAGE_BYTES))).wait_until_filled();
    }

    __device__ void enter(u32 link) const {
        if (after(link) == 0) wait_for_inputs();
        else gate(after(link)).wait(0);
    }

    // Likewise for the finishers, of which one watches the counter for the whole block.
    __device__ void open(u32 link) const {
        if (link > 0 && after(link) > after(link - 1) && finisher_thread() == 0) {
            const u32* counter = counters + after(link) * COUNTER_WORDS;
            for (u32 done = 0; done < GRID_BLOCKS;) asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(done) : "l"(counter) : "memory");
            gate(after(link)).arrive_as_warp<1>();
        }
        __syncwarp();
        enter(link);
        if (link == 0 && finisher_thread() < WARP) gate(0).arrive_as_warp<1>();
    }

    // The finishers tell the other blocks that they have stored a link's results, if any link waits for that.
    __device__ void close(u32 link) const {
        bool is_awaited = false;
        UNROLL for (u32 later = link + 1; later < LINKS; later++) is_awaited |= after(later) == link + 1;
        if (!is_awaited) return;
        sync_finishers();
        if (finisher_thread() == 0) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(counters + (link + 1) * COUNTER_WORDS) : "memory");
    }

    // One warp of each of the `readers` calls it, once its block has read a link's posted words. The last leaves them at zero.
    __device__ void clear_posted(u32 link, u32 readers) const {
        u32 lane = threadIdx.x % WARP;
        if (uniform(lane == 0 ? atomicInc(posted(link) + POSTED_WORDS, readers - 1) : 0) != readers - 1) return;
        UNROLL for (u32 word = 0; word < POSTED_WORDS; word += WARP) posted(link)[word + lane] = 0;
    }

    // One warp of each block calls it. The last block to pass every gate leaves the counters at zero for the next launch.
    __device__ void leave() const {
        if (after(LINKS - 1) == 0) return;
        enter(LINKS - 1);
        if (threadIdx.x % WARP != 0 || count_arrival(counters, GRID_BLOCKS - 1) != GRID_BLOCKS - 1) return;
        UNROLL for (u32 links = 1; links < LINKS; links++) counters[links * COUNTER_WORDS] = 0;
    }
};

// From sm_90 on one lane has the copy engine fill a stage, and before that each lane copies every 32nd chunk.
#if __CUDA_ARCH__ >= 900
constexpr u32 FILLERS = 1;

DEVICE bool is_filler() { return is_elected(); }
DEVICE void start_run(Shared to, const char* from, u32 bytes, Barrier filled) { start_bulk_copy(to, from, bytes, filled); }
// `bytes` are those of its runs.
template <bool HAS_CHUNKS> DEVICE void end_stage(Barrier filled, u32 bytes) {
    if (HAS_CHUNKS) filled.hold_for_copies(), __syncwarp();
    if (is_elected()) filled.arrive_and_expect(bytes);
}
#else
constexpr u32 FILLERS = WARP;

DEVICE bool is_filler() { return true; }
DEVICE void start_run(Shared to, const char* from, u32 bytes, Barrier) {
    for (u32 first = 0, own = threadIdx.x % WARP * 16; first < bytes; first += 16 * WARP) start_copy(to + first + own, from + first + own, first + own < bytes);
}
template <bool> DEVICE void end_stage(Barrier filled, u32) { filled.arrive_after_copies(); }
#endif
