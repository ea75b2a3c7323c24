// Prefill attention on AMD's matrix instructions, with a running softmax. A warp takes 16 of its block's tokens, and
// walks their context TILE_KEYS at a time. Scores are in base two. Defines: TILE_TOKENS, TILE_KEYS. HEAD_DIM is a
// multiple of 16.
//
// Tokens are the B operand of both products. So a lane works for one token throughout, shares it with one other lane,
// and has the scores where the second product wants them.

constexpr u32 THREADS = TILE_TOKENS / FRAGMENT * WARP;
constexpr u32 CHUNKS = HEAD_DIM / 8;
constexpr u32 LOADS = div_ceil(TILE_KEYS * CHUNKS, THREADS);
constexpr u32 HEAD_FRAGMENTS = HEAD_DIM / FRAGMENT, KEY_FRAGMENTS = TILE_KEYS / FRAGMENT;

// Left alone, the compiler loads every operand of a loop before its first product, and runs out of registers.
DEVICE void limit_loads_ahead(u32 fragment) {
    if (fragment % 4 == 3) __builtin_amdgcn_sched_barrier(0);
}

KERNEL(THREADS) attention_wmma(Batch batch, const float* q, Store keys, Store values, const float* sinks, OUTPUT* out,
                               u32 singles, u32 sequences, u32 heads, u32 kv_heads, float scale) {
    // Each row has one spare chunk, so that neighbouring rows lie in different banks. The values are transposed.
    __shared__ Chunk staged_keys[TILE_KEYS][CHUNKS + 1];
    alignas(Chunk) __shared__ u16 staged_values[HEAD_DIM][TILE_KEYS + 8];
    wait_for_inputs();
    const PrefillTile tile = locate_prefill(batch, blockIdx.x, gridDim.x, singles, sequences, heads, kv_heads);
    if (tile.tokens == 0) return;

    // Lanes past the tile's last token repeat it, and store nothing.
    u32 warp_token = threadIdx.x / WARP * FRAGMENT, token = least_of(warp_token + lane_in_half(), tile.tokens - 1);
    u64 start = ((u64)(tile.first_token + token) * heads + tile.head) * HEAD_DIM;
    Operand<f16> query[HEAD_FRAGMENTS];
    UNROLL for (u32 d = 0; d < HEAD_FRAGMENTS; d++) {
        Operand<float> wide = load_operand<float>(q + start + d * FRAGMENT);
        UNROLL for (u32 i = 0; i < DEPTH; i++) query[d].at[i] = saturate_to_f16(wide.at[i] * (scale * LOG2_E));
    }

    float largest = NO_SCORE, total = 0.0f;
    FloatSums sums[HEAD_FRAGMENTS] = {};
    for (u32 first_key = oldest_seen(tile.first_position); first_key < tile.length; first_key += TILE_KEYS) {
        // Slots past the context may hold NaN, so they repeat its last key, which the mask then hides.
        u32 row = threadIdx.x % TILE_KEYS, column = row / FRAGMENT * FRAGMENT + element_of_row(row % FRAGMENT);
        u64 slot = slot_of(tile.table, least_of(first_key + row, tile.length - 1), tile.kv_head, kv_heads);
        auto chunk_of = [](u32 i) { return least_of((i * THREADS + threadIdx.x) / TILE_KEYS, CHUNKS - 1); };
        Run<1> key[LOADS], value[LOADS];
        UNROLL for (u32 i = 0; i < LOADS; i++) {
            key[i] = keys.read<1>(slot, chunk_of(i));
            value[i] = values.read<1>(slot, chunk_of(i));
        }
        __syncthreads();  // The last keys have been read.
        UNROLL for (u32 i = 0; i < LOADS; i++) {
            staged_keys[row][chunk_of(i)] = __builtin_bit_cast(Chunk, key[i].octet(0));
            Octet halves = value[i].octet(0);
            UNROLL for (u32 at = 0; at < 8; at++) staged_values[8 * chunk_of(i) + at][column] = halves.words[at / 2] >> at % 2 * 16;
        }
        __syncthreads();  // These have been written.
        if (warp_token >= tile.tokens || (!TWO_WAY && first_key >= tile.first_position + warp_token + FRAGMENT)) continue;

        FloatSums scores[KEY_FRAGMENTS] = {};
        float raised = largest;
        UNROLL for (u32 n = 0; n < KEY_FRAGMENTS; n++) {
            UNROLL for (u32 d = 0; d < HEAD_FRAGMENTS; d++) {
                wmma(scores[n], load_operand<f16>(&staged_keys[n * FRAGMENT + lane_in_half()][2 * d]), query[d]);
                limit_loads_ahead(d);
            }
            UNROLL for (u32 i = 0; i < 8; i++) {
                u32 seen = first_key + n * FRAGMENT + row_of_sum(i);
                bool is_hidden = seen > newest_seen(batch, tile, token) || seen < oldest_seen(tile.first_position + token);
                scores[n][i] = is_hidden ? MINUS_INFINITY : soft_capped(scores[n][i]);
                if (BIAS_ENTRIES > 0) scores[n][i] += bias_at(batch.biases_of(tile.first_token + token, tile.head), tile.first_position + token, seen);
                raised = fmaxf(raised, scores[n][i]);
            }
        }

        raised = fmaxf(raised, from_lane_xor(raised, FRAGMENT));
        float fade = exp2f(largest - raised);
        largest = raised;
        total *= fade;
        UNROLL for (u32 d = 0; d < HEAD_FRAGMENTS; d++) sums[d] *= fade;
        UNROLL for (u32 n = 0; n < KEY_FRAGMENTS; n++) {
            UNROLL for (u32 i = 0; i < 8; i++) total += scores[n][i] = exp2f(scores[n][i] - raised);
            Operand<f16> shares = operand_from_sums(scores[n]);
            UNROLL for (u32 d = 0; d < HEAD_FRAGMENTS; d++) {
                wmma(sums[d], load_operand<f16>(&staged_values[d * FRAGMENT + lane_in_half()][n * FRAGMENT]), shares);
                limit_loads_ahead(d);
            }
        }
    }

    float inverse = 1.0f / with_sink(total + from_lane_xor(total, FRAGMENT), largest, sinks, tile.head);
    if (warp_token + lane_in_half() >= tile.tokens) return;
    UNROLL for (u32 at = 0; at < 8 * HEAD_FRAGMENTS; at++) {
        out[start + at / 8 * FRAGMENT + row_of_sum(at % 8)] = round_to<OUTPUT>(sums[at / 8][at % 8] * inverse);
    }
}
