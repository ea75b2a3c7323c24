// Prefill attention on tensor cores, with a running softmax. A warp takes 16 of its block's tokens, and
// walks their context TILE_KEYS at a time. Scores are in base two.
// Defines: TILE_TOKENS, TILE_KEYS. HEAD_DIM is a multiple of 16.

constexpr u32 THREADS = TILE_TOKENS / 16 * WARP;
constexpr u32 CHUNKS = HEAD_DIM / 8;

// Each row has one spare chunk, so that the eight rows of a matrix lie in different banks.
struct Stage {
    uint4 keys[TILE_KEYS][CHUNKS + 1];
    uint4 values[TILE_KEYS][CHUNKS + 1];
};

KERNEL(THREADS) attention_tiled(Batch batch, const float* q, const f16* keys, const f16* values, float* out,
                                u32 sequences, u32 heads, u32 kv_heads, float scale) {
    extern __shared__ uint4 shared[];
    Stage* stages = (Stage*)shared;
    wait_for_inputs();

    const PrefillTile tile = locate_prefill(batch, sequences, heads, kv_heads);
    if (tile.tokens == 0) return;
    u32 length = tile.first_position + tile.tokens;

    auto fetch = [&](u32 step) {
        Stage& stage = stages[step % 2];
        UNROLL for (u32 first = 0; first < TILE_KEYS * CHUNKS; first += THREADS) {
            u32 row = (first + threadIdx.x) / CHUNKS, chunk = (first + threadIdx.x) % CHUNKS;
            if (row >= TILE_KEYS) break;
            u32 position = step * TILE_KEYS + row;
            u64 at = slot_of(tile.table, least_of(position, length - 1), tile.kv_head, kv_heads) + 8 * chunk;
            start_copy(&stage.keys[row][chunk], keys + at, position < length);
            start_copy(&stage.values[row][chunk], values + at, position < length);
        }
        end_copy_group();
    };
    u32 first_step = oldest_seen(tile.first_position) / TILE_KEYS;
    fetch(first_step);

    // This lane has parts of two of the tile's tokens: `upper` and the one eight after it.
    u32 lane = threadIdx.x % WARP, t = lane % 4, warp_token = threadIdx.x / WARP * 16, upper = warp_token + lane / 4;
    auto start_of = [&](u32 token) { return ((u64)(tile.first_token + token) * heads + tile.head) * HEAD_DIM + 2 * t; };
    u32 query[HEAD_DIM / 16][4];
    UNROLL for (u32 i = 0; i < HEAD_DIM / 4; i++) {
        u32 token = upper + i % 2 * 8;
        float2 pair = token < tile.tokens ? *(const float2*)(q + start_of(token) + i / 2 * 8) : float2{0.0f, 0.0f};
        f16 low = saturate_to_f16(pair.x * (scale * LOG2_E)), high = saturate_to_f16(pair.y * (scale * LOG2_E));
        query[i / 4][i % 4] = low.bits | (u32)high.bits << 16;
    }

    float largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {}, sums[HEAD_DIM / 8][4] = {};
    for (u32 step = first_step; step * TILE_KEYS < length; step++) {
        wait_for_copies<0>();
        __syncthreads();  // This stage has arrived for everyone, and the other is free to be refilled.
        if ((step + 1) * TILE_KEYS < length) fetch(step + 1);
        const Stage& stage = stages[step % 2];
        u32 first_key = step * TILE_KEYS;
        if (first_key >= tile.first_position + warp_token + 16) continue;

        float scores[TILE_KEYS / 8][4] = {};
        UNROLL for (u32 d = 0; d < HEAD_DIM / 16; d++) {
            UNROLL for (u32 n = 0; n < TILE_KEYS / 16; n++) {
                uint4 b = load_matrices<false>(&stage.keys[16 * n + lane / 16 * 8 + lane % 8][2 * d + lane / 8 % 2]);
                mma<f16>(scores[2 * n], query[d][0], query[d][1], query[d][2], query[d][3], b.x, b.y);
                mma<f16>(scores[2 * n + 1], query[d][0], query[d][1], query[d][2], query[d][3], b.z, b.w);
            }
        }
        if (first_key + TILE_KEYS > tile.first_position + warp_token || first_key < oldest_seen(tile.first_position + warp_token + 15)) {
            UNROLL for (u32 i = 0; i < TILE_KEYS / 2; i++) {
                u32 key = first_key + i / 4 * 8 + 2 * t + i % 2, position = tile.first_position + upper + i / 2 % 2 * 8;
                if (key > position || key < oldest_seen(position)) scores[i / 4][i % 4] = MINUS_INFINITY;
            }
        }

        u32 shares[TILE_KEYS / 8][2];
        UNROLL for (u32 half = 0; half < 2; half++) {
            float raised = largest[half];
            UNROLL for (u32 n = 0; n < TILE_KEYS / 8; n++) raised = fmaxf(raised, fmaxf(scores[n][2 * half], scores[n][2 * half + 1]));
            raised = warp_reduce<4>(raised, Max());
            float fade = exp2f(largest[half] - raised);
            largest[half] = raised;
            total[half] *= fade;
            UNROLL for (u32 i = 0; i < HEAD_DIM / 4; i++) sums[i / 2][2 * half + i % 2] *= fade;
            UNROLL for (u32 n = 0; n < TILE_KEYS / 8; n++) {
                float low = exp2f(scores[n][2 * half] - raised), high = exp2f(scores[n][2 * half + 1] - raised);
                total[half] += low + high;
                shares[n][half] = pack_f16(low, high);
            }
        }

        UNROLL for (u32 n = 0; n < TILE_KEYS / 8; n += 2) {
            UNROLL for (u32 d = 0; d < HEAD_DIM / 8; d += 2) {
                uint4 b = load_matrices<true>(&stage.values[8 * n + lane % 16][d + lane / 16]);
                mma<f16>(sums[d], shares[n][0], shares[n][1], shares[n + 1][0], shares[n + 1][1], b.x, b.y);
                mma<f16>(sums[d + 1], shares[n][0], shares[n][1], shares[n + 1][0], shares[n + 1][1], b.z, b.w);
            }
        }
    }

    UNROLL for (u32 half = 0; half < 2; half++) {
        float inverse = 1.0f / warp_reduce<4>(total[half], Sum());
        if (upper + 8 * half >= tile.tokens) continue;
        UNROLL for (u32 d = 0; d < HEAD_DIM / 8; d++) {
            *(float2*)(out + start_of(upper + 8 * half) + 8 * d) = {sums[d][2 * half] * inverse, sums[d][2 * half + 1] * inverse};
        }
    }
}
