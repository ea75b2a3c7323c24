// Decode attention. A block takes GROUP query heads that share a key head, for one token, over one split of its
// context. The block that finishes last merges the splits, in their order, so the result does not depend on timing.
// Defines: GROUP, WARPS, KEYS (that each lane has in flight), and INCOMING: whether the token's query and
// key still have to be normalized and rotated, and its key and value appended.
//
// A key is spread over KEY_LANES lanes, eight elements each. Scores are in base two.

constexpr u32 THREADS = WARPS * WARP;
constexpr u32 KEY_LANES = HEAD_DIM <= 32 ? 4 : HEAD_DIM <= 64 ? 8 : HEAD_DIM <= 128 ? 16 : 32;
constexpr u32 SPAN = 8 * KEY_LANES;
constexpr u32 TEAMS = THREADS / KEY_LANES;
constexpr u32 PASS = TEAMS * KEYS;

typedef Pack<f16, 8> Octet;

// A softmax over part of the context, not yet divided by its total.
struct alignas(8) Partial {
    float largest;
    float total;
    float sums[HEAD_DIM];
};

// Element `at` of the softmax over `count` parts that lie `stride` apart. Up to MOST are loaded before any is used.
struct Merged {
    float largest, total, sum;
};

template <u32 MOST> DEVICE Merged merge(const Partial* parts, u32 count, u32 stride, u32 at) {
    Merged merged = {NO_SCORE, 0.0f, 0.0f};
    for (u32 first = 0; first < count; first += MOST) {
        Merged loaded[MOST];
        float raised = merged.largest;
        UNROLL for (u32 i = 0; i < MOST; i++) {
            const Partial& part = parts[(first + i) * stride];
            loaded[i] = first + i < count ? Merged{part.largest, part.total, part.sums[at]} : Merged{NO_SCORE, 0.0f, 0.0f};
        }
        UNROLL for (u32 i = 0; i < MOST; i++) raised = fmaxf(raised, loaded[i].largest);
        float fade = exp2f(merged.largest - raised);
        merged = {raised, merged.total * fade, merged.sum * fade};
        UNROLL for (u32 i = 0; i < MOST; i++) {
            fade = exp2f(loaded[i].largest - raised);
            merged.total += loaded[i].total * fade;
            merged.sum += loaded[i].sum * fade;
        }
    }
    return merged;
}

KERNEL(THREADS) attention_split(Batch batch, Incoming incoming, const float* q, f16* keys, f16* values, float* out,
                                Partial* partials, u32* arrivals, u32 heads, u32 kv_heads, float scale) {
    __shared__ Pack<float, 8> queries[GROUP][KEY_LANES];
    __shared__ Octet newest[2][KEY_LANES];
    __shared__ Partial of_warp[WARPS][GROUP];
    __shared__ bool is_last;

    u64 token = blockIdx.x / (heads / GROUP);
    u32 first_head = blockIdx.x % (heads / GROUP) * GROUP, kv_head = first_head / (heads / kv_heads);
    u32 team = threadIdx.x / KEY_LANES, part = threadIdx.x % KEY_LANES;

    // With one token, all that is read before the wait was written before this step began.
    if (!INCOMING) wait_for_inputs();
    const u32* table = batch.table_of(token);
    u32 length = batch.positions[token] + 1, cached = length - INCOMING, oldest = oldest_seen(length - 1);
    u32 split_length = div_ceil(div_ceil(length - oldest, gridDim.y), PASS) * PASS, splits = div_ceil(length - oldest, split_length);
    u32 start = oldest + blockIdx.y * split_length, end = least_of(length, start + split_length);
    if (start >= length) return;

    Octet key[KEYS], value[KEYS];
    auto load_pass = [&](u32 first) {
        UNROLL for (u32 i = 0; i < KEYS; i++) {
            u32 position = first + i * TEAMS + team;
            key[i] = value[i] = {};
            if (position >= cached) continue;
            u64 slot = slot_of(table, position, kv_head, kv_heads);
            key[i] = load_pack<8, HEAD_DIM>(keys + slot, 8 * part);
            value[i] = load_pack<8, HEAD_DIM>(values + slot, 8 * part);
        }
    };
    load_pass(start);
    u64 newest_slot = slot_of(table, length - 1, kv_head, kv_heads);
    if (INCOMING) wait_for_inputs();

    UNROLL for (u32 first = 0; first < GROUP * SPAN; first += THREADS) {
        u32 head = (first + threadIdx.x) / SPAN, at = (first + threadIdx.x) % SPAN;
        if (head >= GROUP) break;
        Head query = query_head(incoming, q, token, first_head + head, heads);
        ((float*)queries[head])[at] = at < HEAD_DIM ? query[at] * (scale * LOG2_E) : 0.0f;
    }
    if (INCOMING && end == length) {
        for (u32 at = threadIdx.x; at < SPAN; at += THREADS) {
            Head head = key_head(incoming, token, kv_head, kv_heads);
            f16 new_key = saturate_to_f16(at < HEAD_DIM ? head[at] : 0.0f);
            f16 new_value = saturate_to_f16(at < HEAD_DIM ? incoming.v[(token * kv_heads + kv_head) * HEAD_DIM + at] : 0.0f);
            ((f16*)newest[0])[at] = new_key;
            ((f16*)newest[1])[at] = new_value;
            if (at < HEAD_DIM && first_head % (heads / kv_heads) == 0) {
                keys[newest_slot + at] = new_key;
                values[newest_slot + at] = new_value;
            }
        }
    }
    __syncthreads();

    // The lanes of a warp share `largest`, so that their sums can simply be added at the end.
    float largest[GROUP], total[GROUP] = {}, sums[GROUP][8] = {};
    UNROLL for (u32 head = 0; head < GROUP; head++) largest[head] = NO_SCORE;
    for (u32 first = start; first < end; first += PASS) {
        if (first > start) load_pass(first);
        UNROLL for (u32 i = 0; i < KEYS; i++) {
            if (INCOMING && first + i * TEAMS + team == cached) {
                key[i] = newest[0][part];
                value[i] = newest[1][part];
            }
        }
        UNROLL for (u32 head = 0; head < GROUP; head++) {
            Pack<float, 8> query = queries[head][part];
            float scores[KEYS], raised = largest[head];
            UNROLL for (u32 i = 0; i < KEYS; i++) {
                float score = 0.0f;
                UNROLL for (u32 at = 0; at < 8; at++) score += query.at[at] * to_float(key[i].at[at]);
                score = warp_reduce<KEY_LANES>(score, Sum());
                scores[i] = first + i * TEAMS + team < end ? score : MINUS_INFINITY;
                raised = fmaxf(raised, scores[i]);
            }
            UNROLL for (u32 mask = KEY_LANES; mask < WARP; mask *= 2) raised = fmaxf(raised, from_lane_xor(raised, mask));
            float fade = exp2f(largest[head] - raised);
            largest[head] = raised;
            total[head] *= fade;
            UNROLL for (u32 at = 0; at < 8; at++) sums[head][at] *= fade;
            UNROLL for (u32 i = 0; i < KEYS; i++) {
                float share = exp2f(scores[i] - raised);
                total[head] += share;
                UNROLL for (u32 at = 0; at < 8; at++) sums[head][at] += share * to_float(value[i].at[at]);
            }
        }
    }

    UNROLL for (u32 head = 0; head < GROUP; head++) {
        UNROLL for (u32 mask = KEY_LANES; mask < WARP; mask *= 2) {
            total[head] += from_lane_xor(total[head], mask);
            UNROLL for (u32 at = 0; at < 8; at++) sums[head][at] += from_lane_xor(sums[head][at], mask);
        }
        if (threadIdx.x % WARP >= KEY_LANES) continue;
        Partial& mine = of_warp[threadIdx.x / WARP][head];
        UNROLL for (u32 at = 0; at < 8; at++) if (8 * part + at < HEAD_DIM) mine.sums[8 * part + at] = sums[head][at];
        if (part == 0) {
            mine.largest = largest[head];
            mine.total = total[head];
        }
    }
    __syncthreads();

    float* results = out + (token * heads + first_head) * HEAD_DIM;
    Partial* of_split = partials + (u64)blockIdx.x * gridDim.y * GROUP;
    for (u32 index = threadIdx.x; index < GROUP * HEAD_DIM; index += THREADS) {
        u32 head = index / HEAD_DIM, at = index % HEAD_DIM;
        Merged merged = merge<WARPS>(&of_warp[0][head], WARPS, GROUP, at);
        if (splits == 1) {
            results[index] = merged.sum / merged.total;
            continue;
        }
        Partial& mine = of_split[blockIdx.y * GROUP + head];
        mine.sums[at] = merged.sum;
        if (at == 0) {
            mine.largest = merged.largest;
            mine.total = merged.total;
        }
    }
    if (splits == 1) return;

    finish_stores();
    __syncthreads();  // The block's part is written, and the first fence publishes all of it.
    if (threadIdx.x == 0) {
        __threadfence();
        // The count wraps to zero, ready for the next launch.
        is_last = atomicInc(arrivals + blockIdx.x, splits - 1) == splits - 1;
        __threadfence();
    }
    __syncthreads();
    if (!is_last) return;
    for (u32 index = threadIdx.x; index < GROUP * HEAD_DIM; index += THREADS) {
        Merged merged = merge<12>(of_split + index / HEAD_DIM, splits, GROUP, index % HEAD_DIM);
        results[index] = merged.sum / merged.total;
    }
}
