// Which token, heads and split of its context a block of `attention_split.cu` takes. Defines: CLUSTER, the most blocks in one, which
// takes all the splits along the grid's second axis. Without clusters, SPARE_BLOCKS: as many as the device runs at once.

// The positions that a token attends to, from the start of the oldest one's block.
struct Extent {
    u32 oldest, first, end;

    __device__ Extent(const Batch& batch, u32 token)
        : oldest(oldest_seen(batch.positions[token])), first(oldest / BLOCK_TOKENS * BLOCK_TOKENS), end(batch.newest_seen(token) + 1) {}
};

struct Split {
    // `group` counts the token's heads by GROUP.
    u32 token, group, index, count;
    // Where the splits of these heads leave their parts, and count their arrivals.
    u32 first_part;
};

#if CLUSTER > 1
DEVICE Split locate_split(const Batch&, u32 groups) { return {blockIdx.x / groups, blockIdx.x % groups, blockIdx.y, gridDim.y}; }
#else
// A token's splits are its share of the device by the length of its context, so a long one among short ones does not walk alone.
// The first blocks take the first splits, and the spare ones any others. A block that is left over gets a count of zero.
DEVICE Split locate_split(const Batch& batch, u32 groups) {
    u32 tokens = (gridDim.x - SPARE_BLOCKS) / groups, lane = threadIdx.x % WARP;
    bool is_spare = blockIdx.x >= tokens * groups;
    u32 own = blockIdx.x / groups, group = blockIdx.x % groups;
    // Every block reads every length, which with so many would take longer than splits could save.
    if (tokens > 512) return {own, group, 0, !is_spare};
    auto length = [&](u32 token) {
        Extent extent(batch, token);
        return (float)(extent.end - extent.first);
    };
    float total = 0.0f;
    _Pragma("unroll 4") for (u32 token = lane; token < tokens; token += WARP) total += length(token);
    // The factor keeps a whole quotient from being rounded down, and is too small to give out one block more.
    float per_position = SPARE_BLOCKS * (1.0f + 0x1p-16f) / (warp_reduce(total, Sum()) * groups);
    auto splits = [&](u32 token) { return greatest_of(length(token) * per_position, 1); };
    if (!is_spare && splits(own) == 1) return {own, group, 0, 1};
    // These count the splits that are not first ones, and those that have a part.
    u32 later = 0, parts = 0;
    _Pragma("unroll 1") for (u32 token = lane; token - lane < tokens; token += WARP) {
        u32 count = token < tokens ? splits(token) : 1, own_parts = count > 1 ? count : 0;
        u32 later_end = later + running_sum(count - 1), parts_end = parts + running_sum(own_parts);
        u32 index = is_spare ? own - tokens + count - later_end : 0;
        bool is_own = is_spare ? index - 1 < count - 1 : token == own;
        auto found = [&](u32 value) { return warp_max(is_own ? value : 0); };
        if (found(1)) return {found(token), group, found(index), found(count), found((parts_end - count) * groups + group * count)};
        later = warp_max(later_end), parts = warp_max(parts_end);
    }
    return {};
}
#endif
