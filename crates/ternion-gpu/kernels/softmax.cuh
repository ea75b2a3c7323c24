// What the prefill kernels on NVIDIA's tensor cores share: a running softmax over TILE_KEYS keys at a time, in base two.
// A warp takes 16 of its block's tokens. Lane 4g + t has parts of tokens g and g + 8 of those. With several SLICES, as many
// warps take them, each for a part of the head. Defines: SLICES; VALUE_DIM; COPIERS, the threads that fetch keys and values.

constexpr u32 CHUNKS = HEAD_DIM / 8, SLICE_DIM = VALUE_DIM / SLICES;

// The warps that share 16 tokens are a team. They are neighbours, unless each slice has to be a warpgroup.
#if WARPGROUPS
constexpr u32 SLICE_STRIDE = 4;
#else
constexpr u32 SLICE_STRIDE = 1;
#endif
DEVICE u32 own_slice() { return threadIdx.x / WARP / SLICE_STRIDE % SLICES; }
DEVICE u32 own_team() { return SLICE_STRIDE > 1 ? threadIdx.x / WARP % SLICE_STRIDE : threadIdx.x / WARP / SLICES; }

typedef Swizzled<TILE_KEYS, CHUNKS> KeyTile;
typedef float Scores[TILE_KEYS / 8][4];
typedef u32 Shares[TILE_KEYS / 8][2];

// Whether `position` is in the cache. The blocks before the window may have been freed, and hold anything.
DEVICE bool is_cached(const PrefillTile& tile, u32 position) {
    return position < tile.length && (WINDOW == 0 || position >= oldest_seen(tile.first_position) / BLOCK_TOKENS * BLOCK_TOKENS);
}

#if QUANTIZED
// A thread copies 16 codes into the first of the two chunks that they will fill, and their scale into the second. It
// later widens its own copies in place, which needs no barrier and no more memory.
template <class Visit> DEVICE void for_each_own_pair(Visit visit) {
    constexpr u32 PAIRS = CHUNKS / 2;
    _Pragma("unroll 4") for (u32 first = 0; first < TILE_KEYS * PAIRS; first += COPIERS) {
        u32 index = first + threadIdx.x % COPIERS;
        if (index < TILE_KEYS * PAIRS) visit(index / PAIRS, index % PAIRS * 2);
    }
}

// Starts to copy keys or values from `first` on, with zeros where there are none.
DEVICE void fetch_tile(KeyTile to, Store store, const PrefillTile& tile, u32 kv_heads, u32 first) {
    for_each_own_pair([&](u32 row, u32 chunk) {
        u64 slot = slot_of(tile.table, least_of(first + row, tile.length - 1), tile.kv_head, kv_heads);
        bool exists = is_cached(tile, first + row);
        start_copy_or_zero<16>(to.at(row, chunk), store.elements + slot * HEAD_DIM + 8 * chunk, exists);
        // The smallest copy is of two scales.
        start_copy_or_zero<4>(to.at(row, chunk + 1), store.scales + (slot * GROUPS + chunk / 4) / 2 * 2, exists);
    });
}

// Comes between the arrival of a thread's copies and the barrier before they are read.
DEVICE void widen_tile(KeyTile tile) {
    for_each_own_pair([&](u32 row, u32 chunk) {
        Run<2> run;
        load_shared<4>(run.words.at, tile.at(row, chunk));
        load_shared<1>(&run.scale_bits, tile.at(row, chunk + 1));
        run.scale_bits >>= (row * GROUPS + chunk / 4) % 2 * 16;
        UNROLL for (u32 i = 0; i < 2; i++) store_shared(tile.at(row, chunk + i), run.octet(i).words);
    });
}
#else
// Starts to copy keys or values from `first` on, with zeros where there are none. A thread's chunks have one column and,
// within each block of the cache, lie a fixed way apart.
DEVICE void fetch_tile(KeyTile to, Store store, const PrefillTile& tile, u32 kv_heads, u32 first) {
    constexpr u32 LANES = CHUNKS <= 8 ? 8 : CHUNKS <= 16 ? 16 : CHUNKS <= 32 ? 32 : 64, ROWS = least_of(COPIERS / LANES, BLOCK_TOKENS);
    static_assert(TILE_KEYS % BLOCK_TOKENS == 0 && BLOCK_TOKENS % ROWS == 0);
    u32 chunk = threadIdx.x % LANES, row = threadIdx.x % COPIERS / LANES;
    if (chunk >= CHUNKS || row >= ROWS) return;
    UNROLL for (u32 block = 0; block < TILE_KEYS; block += BLOCK_TOKENS) {
        u32 position = least_of(first + block, (tile.length - 1) / BLOCK_TOKENS * BLOCK_TOKENS);
        const f16* from = store.elements + slot_of(tile.table, position, tile.kv_head, kv_heads) * HEAD_DIM + row * HEAD_DIM + 8 * chunk;
        UNROLL for (u32 i = 0; i < BLOCK_TOKENS; i += ROWS) {
            start_copy_or_zero<16>(to.at(block + i + row, chunk), from + i * HEAD_DIM, is_cached(tile, first + block + i + row));
        }
    }
}

DEVICE void widen_tile(KeyTile) {}
#endif

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Adds the products of a warp's queries with the keys' elements from `first_chunk` on, in every STRIDEth step of 16.
template <u32 STRIDE, u32 STEPS> DEVICE void add_scores(Scores& scores, const u32 (&query)[STEPS][4], KeyTile keys, u32 first_chunk) {
    u32 lane = threadIdx.x % WARP;
    UNROLL for (u32 d = 0; d < STEPS; d++) {
        UNROLL for (u32 n = 0; n < TILE_KEYS / 16; n++) {
            uint4 b = load_matrices<false>(keys.at(16 * n + lane / 16 * 8 + lane % 8, first_chunk + 2 * STRIDE * d + lane / 8 % 2));
            mma<f16>(scores[2 * n], {query[d][0], query[d][1], query[d][2], query[d][3]}, b.x, b.y);
            mma<f16>(scores[2 * n + 1], {query[d][0], query[d][1], query[d][2], query[d][3]}, b.z, b.w);
        }
    }
}

// Makes each warp's scores the sum of all the slices', in one order, so that they agree on the softmax. The barrier at the start of a
// step keeps this from overtaking their reads.
DEVICE void join_slices(Scores& scores, Shared room) {
    u32 first_thread = threadIdx.x - own_slice() * SLICE_STRIDE * WARP;
    UNROLL for (u32 n = 0; n < TILE_KEYS / 8; n++) {
        u32 words[4];
        UNROLL for (u32 i = 0; i < 4; i++) words[i] = __float_as_uint(scores[n][i]);
        store_shared(room + 16 * (n * COPIERS + threadIdx.x), words);
    }
    sync_team_of_warps<SLICES>(own_team());
    UNROLL for (u32 n = 0; n < TILE_KEYS / 8; n++) {
        UNROLL for (u32 slice = SLICES == 2; slice < SLICES; slice++) {
            // The sum of two is the same in either order.
            u32 words[4], thread = SLICES == 2 ? threadIdx.x ^ SLICE_STRIDE * WARP : first_thread + slice * SLICE_STRIDE * WARP;
            load_shared<4>(words, room + 16 * (n * COPIERS + thread));
            UNROLL for (u32 i = 0; i < 4; i++) scores[n][i] = (slice > 0 ? scores[n][i] : 0.0f) + __uint_as_float(words[i]);
        }
    }
}

struct Softmax {
    const Batch& batch;
    const PrefillTile& tile;
    u32 heads;
    u32 first_element = own_slice() * SLICE_DIM;
    u32 warp_token = own_team() * 16, upper = warp_token + threadIdx.x % WARP / 4;
    // The last position that every token of the warp attends to. A later token never sees less far.
    u32 seen_by_all = newest_seen(batch, tile, warp_token);
    float largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {}, sums[SLICE_DIM / 8][4] = {};

    // Of this lane's first pair of elements, in the queries and in the output.
    __device__ u64 start_of(u32 token) const { return ((u64)(tile.first_token + token) * heads + tile.head) * HEAD_DIM + first_element + threadIdx.x % 4 * 2; }

    __device__ void load_queries(u32 (&query)[SLICE_DIM / 16][4], const float* q, float scale) const {
        UNROLL for (u32 i = 0; i < SLICE_DIM / 4; i++) {
            u32 token = upper + i % 2 * 8;
            float2 pair = token < tile.tokens ? *(const float2*)(q + start_of(token) + i / 2 * 8) : float2{0.0f, 0.0f};
            f16 low = saturate_to_f16(pair.x * (scale * LOG2_E)), high = saturate_to_f16(pair.y * (scale * LOG2_E));
            query[i / 4][i % 4] = low.bits | (u32)high.bits << 16;
        }
    }

    // Turns scores into shares, in place, and gives what the sums so far must be multiplied by.
    __device__ void weigh(Scores& scores, u32 first_key, float (&fades)[2]) {
        UNROLL for (u32 i = 0; i < TILE_KEYS / 2; i++) scores[i / 4][i % 4] = soft_capped(scores[i / 4][i % 4]);
        UNROLL for (u32 i = 0; i < TILE_KEYS / 2 && BIAS_ENTRIES > 0; i++) {
            u32 token = least_of(upper + i / 2 % 2 * 8, tile.tokens - 1);
            scores[i / 4][i % 4] += bias_at(batch.biases_of(tile.first_token + token, tile.head), tile.first_position + token, first_key + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
        }
        u32 first_position = tile.first_position + warp_token;
        if (first_key + TILE_KEYS - 1 > seen_by_all || first_key < oldest_seen(first_position + 15)) {
            UNROLL for (u32 i = 0; i < TILE_KEYS / 2; i++) {
                u32 key = first_key + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, token = upper + i / 2 % 2 * 8;
                bool is_hidden = key > newest_seen(batch, tile, token) || key < oldest_seen(tile.first_position + token);
                if (is_hidden) scores[i / 4][i % 4] = MINUS_INFINITY;
            }
        }
        UNROLL for (u32 half = 0; half < 2; half++) {
            float raised = largest[half];
            UNROLL for (u32 n = 0; n < TILE_KEYS / 8; n++) raised = fmaxf(raised, fmaxf(scores[n][2 * half], scores[n][2 * half + 1]));
            raised = warp_reduce<4>(raised, Max());
            fades[half] = fast_exp2(largest[half] - raised);
            largest[half] = raised;
            total[half] *= fades[half];
            UNROLL for (u32 i = 0; i < TILE_KEYS / 4; i++) {
                float& score = scores[i / 2][2 * half + i % 2];
                total[half] += score = fast_exp2(score - raised);
            }
        }
    }

    // Fades the sums, and narrows the shares for the product that adds to them. With many sums and few keys in a step, it pays to
    // check that they need it, since late in a context the largest score seldom rises.
    template <bool CHECKS = false> __device__ void advance(const Scores& scores, const float (&fades)[2], Shares& shares) {
        if (!CHECKS || __any_sync(~0u, fades[0] != 1.0f || fades[1] != 1.0f)) {
            UNROLL for (u32 i = 0; i < SLICE_DIM / 2; i++) sums[i / 4][i % 4] *= fades[i / 2 % 2];
        }
        UNROLL for (u32 i = 0; i < TILE_KEYS / 4; i++) {
            shares[i / 2][i % 2] = pack_f16(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
        }
    }

    // Adds the values' elements from `first_chunk` on to the sums.
    __device__ void add_values(const Shares& shares, KeyTile values, u32 first_chunk) {
        u32 lane = threadIdx.x % WARP;
        UNROLL for (u32 n = 0; n < TILE_KEYS / 8; n += 2) {
            UNROLL for (u32 d = 0; d < SLICE_DIM / 8; d += 2) {
                uint4 b = load_matrices<true>(values.at(8 * n + lane % 16, first_chunk + d + lane / 16));
                mma<f16>(sums[d], {shares[n][0], shares[n][1], shares[n + 1][0], shares[n + 1][1]}, b.x, b.y);
                mma<f16>(sums[d + 1], {shares[n][0], shares[n][1], shares[n + 1][0], shares[n + 1][1]}, b.z, b.w);
            }
        }
    }

    __device__ void store(OUTPUT* out, const float* sinks) const {
        UNROLL for (u32 half = 0; half < 2; half++) {
            float inverse = 1.0f / with_sink(warp_reduce<4>(total[half], Sum()), largest[half], sinks, tile.head);
            if (upper + 8 * half >= tile.tokens) continue;
            UNROLL for (u32 d = 0; d < SLICE_DIM / 8; d++) {
                OUTPUT first = round_to<OUTPUT>(sums[d][2 * half] * inverse), second = round_to<OUTPUT>(sums[d][2 * half + 1] * inverse);
                *(Pack<OUTPUT, 2>*)(out + start_of(upper + 8 * half) + 8 * d) = {{first, second}};
            }
        }
    }
};
