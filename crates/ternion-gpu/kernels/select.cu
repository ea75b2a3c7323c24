// Chooses the groups of positions that each token sees. The blocks along the grid's second axis score a token's groups, a thread
// to each. The last of them to finish finds the least score that is kept, a byte at a time, and lists the groups in order.
// Defines: HEADS; KEPT; SIZE, the positions in a group.

constexpr u32 THREADS = 256, OCTETS = div_ceil(HEAD_DIM, 8), HEADS_AT_ONCE = least_of(HEADS, 4);
// Of each count, since most scores share their first byte.
constexpr u32 COPIES = 8;

typedef Pack<float, 8> Queries[HEADS][OCTETS];

// The bits of a group's score, which are ordered as it is, with NaN last.
DEVICE u32 rank_of(const Queries& queries, Store keys, u64 slot) {
    float score = 0.0f;
    _Pragma("unroll 1") for (u32 first = 0; first < HEADS; first += HEADS_AT_ONCE) {
        float sums[HEADS_AT_ONCE] = {};
        _Pragma("unroll 4") for (u32 octet = 0; octet < OCTETS; octet++) {
            Run<1> key = keys.read<1>(slot, octet);
            UNROLL for (u32 head = 0; head < HEADS_AT_ONCE; head++) {
                Pack<float, 8> query = queries[least_of(first + head, HEADS - 1)][octet];
                UNROLL for (u32 i = 0; i < 8; i++) sums[head] += query.at[i] * key[i];
            }
        }
        UNROLL for (u32 head = 0; head < HEADS_AT_ONCE; head++) score += sums[head] < 0.0f || first + head >= HEADS ? 0.0f : sums[head];
    }
    return __float_as_uint(fabsf(score));
}

// The sum over the threads before this one.
DEVICE u32 sum_before(u32 own) {
    __shared__ u32 of_warp[THREADS / WARP];
    u32 running = running_sum(own);
    __syncthreads();  // The last call's sums have been read.
    if (threadIdx.x % WARP == WARP - 1) of_warp[threadIdx.x / WARP] = running;
    __syncthreads();
    UNROLL for (u32 warp = 0; warp < THREADS / WARP; warp++) running += warp < threadIdx.x / WARP ? of_warp[warp] : 0;
    return running - own;
}

// The least rank that is kept, and how many of those that equal it are.
DEVICE uint2 find_least(const u32* ranks, u32 count) {
    __shared__ u32 counts[COPIES][THREADS + 1];
    __shared__ uint2 found;
    uint2 least = {0, KEPT};
    _Pragma("unroll 1") for (int shift = 24; shift >= 0; shift -= 8) {
        UNROLL for (u32 copy = 0; copy < COPIES; copy++) counts[copy][threadIdx.x] = 0;
        __syncthreads();
        _Pragma("unroll 8") for (u32 group = threadIdx.x; group < count; group += THREADS) {
            u32 leading = ranks[group] >> shift;
            if (leading >> 8 == least.x) atomicAdd(&counts[threadIdx.x % COPIES][255 - leading % 256], 1u);
        }
        __syncthreads();
        u32 own = 0;
        UNROLL for (u32 copy = 0; copy < COPIES; copy++) own += counts[copy][threadIdx.x];
        u32 higher = sum_before(own);
        if (higher < least.y && higher + own >= least.y) found = {least.x << 8 | (255 - threadIdx.x), least.y - higher};
        __syncthreads();
        least = found;
    }
    return least;
}

KERNEL(THREADS) select_groups(Batch batch, const float* q, Store keys, u32* out, u32* ranks, u32* arrivals, u32 tokens, u32 stride) {
    __shared__ Queries queries;
    wait_for_inputs();
    ranks += (u64)blockIdx.x * stride;
    FOR_EACH_ROW(token, tokens) {
        u32 complete = (batch.positions[token] + 1) / SIZE, *chosen = out + token * (KEPT + 1);
        if (complete <= KEPT) {
            for (u32 group = blockIdx.y * THREADS + threadIdx.x; group <= KEPT; group += gridDim.y * THREADS) chosen[group] = group;
            continue;
        }
        __syncthreads();  // The last token's queries and ranks have been read.
        for (u32 at = threadIdx.x; at < HEADS * OCTETS * 8; at += THREADS) {
            u32 head = at / (8 * OCTETS), element = at % (8 * OCTETS);
            queries[head][element / 8].at[element % 8] = element < HEAD_DIM ? q[(token * HEADS + head) * HEAD_DIM + element] : 0.0f;
        }
        __syncthreads();
        for (u32 group = blockIdx.y * THREADS + threadIdx.x; group < complete; group += gridDim.y * THREADS) {
            ranks[group] = rank_of(queries, keys, slot_of(batch.table_of(token), (group + 1) * SIZE - 1, 0, 1));
        }
        if (!arrives_last(arrivals + blockIdx.x, gridDim.y)) continue;

        uint2 least = find_least(ranks, complete);
        u32 each = div_ceil(complete, THREADS), first = threadIdx.x * each, end = least_of(first + each, complete), above = 0, equal = 0;
        _Pragma("unroll 8") for (u32 group = first; group < end; group++) above += ranks[group] > least.x, equal += ranks[group] == least.x;
        above = sum_before(above), equal = sum_before(equal);
        for (u32 group = first; group < end; group++) {
            u32 rank = ranks[group];
            if (rank > least.x || (rank == least.x && equal < least.y)) chosen[above + least_of(equal, least.y)] = group;
            above += rank > least.x, equal += rank == least.x;
        }
        if (threadIdx.x == 0) chosen[KEPT] = complete;
    }
}
