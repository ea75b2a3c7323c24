// A run of small ops. The BLOCKS along the grid's second axis share a row, and each of their threads, a *lane*, takes one column of
// every tile of it. Values stay in registers, so nothing lies between the ops but means, in shared memory. With few rows the time is all
// latency, so every load is issued before any arithmetic, and those of vectors and states before the wait.
// Defines: THREADS; BLOCKS; CLUSTERED, if they are several and take means; NO_SLOT; and STATEMENTS, which `select/rowwise` writes.

constexpr u32 LANES = BLOCKS * THREADS;

struct Values {
    const float* inputs[32];
    float* outputs[12];
};

// These keep a NaN in `a`.
DEVICE float lesser(float a, float b) { return b < a ? b : a; }
DEVICE float greater(float a, float b) { return b > a ? b : a; }

// An element of the state that the step's one token starts from.
template <u32 WIDTH> DEVICE float kept(const float* store, uint2 slot, u32 at) { return slot.x == NO_SLOT ? 0.0f : store[(u64)slot.x * WIDTH + at]; }

template <u32 COUNT> DEVICE void store(float* tile, u32 lane, float element) {
    if (COUNT == LANES || lane < COUNT) tile[lane] = element;
}

#if CLUSTERED
DEVICE void sync_row() { sync_cluster(); }
DEVICE float from_block(const float* own, u32 block) { return *(const float*)__cluster_map_shared_rank(own, block); }
#else
DEVICE void sync_row() { __syncthreads(); }
DEVICE float from_block(const float* own, u32) { return *own; }
#endif

// The first step of a mean: the sum of each *unit* of so many lanes. No unit lies in two heads.
template <u32 UNIT> DEVICE void add_up(float* units, u32 tile, float term) {
    term = warp_reduce<UNIT>(term, Sum());
    if (threadIdx.x % UNIT == 0) units[(tile * THREADS + threadIdx.x) / UNIT] = term;
}

// The second, which every block does for itself: `finish` of the sum of each head's PARTS units. A team of lanes takes a head, and the
// teams before FIRST_TEAM are busy with other means.
template <u32 UNIT, u32 PARTS, u32 FIRST_TEAM, u32 HEADS, class Finish> DEVICE void hold(float (&means)[HEADS], const float* units, Finish finish) {
    constexpr u32 TEAM = 8, TEAMS = THREADS / TEAM;
    u32 team = (threadIdx.x / TEAM + TEAMS - FIRST_TEAM % TEAMS) % TEAMS;
    // All of a warp's teams go round as often as its first.
    _Pragma("unroll 1") for (u32 head = team; head / (WARP / TEAM) < div_ceil(HEADS, WARP / TEAM); head += TEAMS) {
        float sum = 0.0f;
        _Pragma("unroll 12") for (u32 first = 0; first < PARTS; first += TEAM) {
            u32 part = first + threadIdx.x % TEAM, col = (least_of(head, HEADS - 1) * PARTS + least_of(part, PARTS - 1)) * UNIT;
            float term = from_block(units + (col / LANES * THREADS + col % THREADS) / UNIT, col % LANES / THREADS);
            sum += part < PARTS ? term : 0.0f;
        }
        sum = warp_reduce<TEAM>(sum, Sum());
        if (threadIdx.x % TEAM == 0 && head < HEADS) means[head] = finish(sum);
    }
}

KERNEL(THREADS) rowwise(Values values, const uint2* slots, u32 rows) {
    const u32 lane = blockIdx.y * THREADS + threadIdx.x;
    const uint2 slot = slots ? slots[0] : uint2{};
    FOR_EACH_ROW(row, rows) {
        STATEMENTS
        sync_row();  // What this row holds has been read.
    }
}
