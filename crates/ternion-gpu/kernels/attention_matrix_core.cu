// Prefill attention on AMD's matrix instructions, with a running softmax. A wave takes 16 of its block's tokens, and
// walks their context TILE_KEYS at a time. Scores are in base two. Defines: TILE_TOKENS, TILE_KEYS, SLICES.
//
// Tokens are the B operand of both products. So a lane works for one token throughout, shares it with a lane of each other
// group, and has the scores where the second product wants them.
//
// The queries and sums of a wide head do not fit in a wave's registers. A team of SLICES waves then takes the 16 tokens, each
// wave with a slice of the head that is a multiple of 16. They add up their scores through the LDS.

constexpr u32 THREADS = SLICES * TILE_TOKENS / FRAGMENT * WAVE;
constexpr u32 CHUNKS = HEAD_DIM / 8, SLICE_DIM = HEAD_DIM / SLICES;
constexpr u32 LOADS = div_ceil(TILE_KEYS * CHUNKS, THREADS);
constexpr u32 HEAD_FRAGMENTS = SLICE_DIM / FRAGMENT, KEY_FRAGMENTS = TILE_KEYS / FRAGMENT;

// Left alone, the compiler loads every operand of a loop before its first product, and runs out of registers.
DEVICE void limit_loads_ahead(u32 fragment) {
    if (fragment % 4 == 3) __builtin_amdgcn_sched_barrier(0);
}

// Makes each wave's scores the sum of its team's, in one order, so that they agree on the softmax. The whole block takes part.
// The barriers at the start of a step keep this from overtaking the last step's reads.
DEVICE void join_slices(FloatSums (&scores)[KEY_FRAGMENTS]) {
    __shared__ FloatSums parts[KEY_FRAGMENTS][THREADS];
    UNROLL for (u32 n = 0; n < KEY_FRAGMENTS; n++) parts[n][threadIdx.x] = scores[n];
    __syncthreads();
    u32 first = threadIdx.x - threadIdx.x / WAVE % SLICES * WAVE;
    UNROLL for (u32 n = 0; n < KEY_FRAGMENTS; n++) {
        scores[n] = parts[n][first];
        UNROLL for (u32 slice = 1; slice < SLICES; slice++) scores[n] += parts[n][first + slice * WAVE];
    }
}

KERNEL(THREADS) attention_matrix_core(Batch batch, const float* q, Store keys, Store values, const float* sinks, OUTPUT* out,
                                      u32 singles, u32 sequences, u32 heads, u32 kv_heads, float scale) {
    // Each row has one spare chunk, so that neighbouring rows lie in different banks. The values are transposed.
    __shared__ Chunk staged_keys[TILE_KEYS][CHUNKS + 1];
    alignas(Chunk) __shared__ u16 staged_values[HEAD_DIM][TILE_KEYS + 8];
    wait_for_inputs();
    const PrefillTile tile = locate_prefill(batch, blockIdx.x, gridDim.x, singles, sequences, heads, kv_heads);
    if (tile.tokens == 0) return;

    // Lanes past the tile's last token repeat it, and store nothing.
    u32 wave_token = threadIdx.x / WAVE / SLICES * FRAGMENT;
    u32 token = least_of(wave_token + lane_in_group(), tile.tokens - 1);
    u32 slice_start = threadIdx.x / WAVE % SLICES * SLICE_DIM;
    u64 start = ((u64)(tile.first_token + token) * heads + tile.head) * HEAD_DIM + slice_start;
    Operand<f16> query[HEAD_FRAGMENTS];
    UNROLL for (u32 d = 0; d < HEAD_FRAGMENTS; d++) {
        Operand<float> wide = load_operand<float>(q + start + d * FRAGMENT);
        UNROLL for (u32 i = 0; i < DEPTH<f16>; i++) query[d].at[i] = saturate_to_f16(wide.at[i] * (scale * LOG2_E));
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
        bool is_idle = wave_token >= tile.tokens || (!TWO_WAY && first_key >= tile.first_position + wave_token + FRAGMENT);
        if (SLICES == 1 && is_idle) continue;

        FloatSums scores[KEY_FRAGMENTS] = {};
        UNROLL for (u32 n = 0; n < KEY_FRAGMENTS; n++) {
            const Chunk* of_key = &staged_keys[n * FRAGMENT + lane_in_group()][slice_start / 8];
            UNROLL for (u32 d = 0; d < HEAD_FRAGMENTS; d++) {
                multiply_add(scores[n], load_operand<f16>(of_key + 2 * d), query[d]);
                limit_loads_ahead(d);
            }
        }
        if constexpr (SLICES > 1) join_slices(scores);
        if (is_idle) continue;

        float raised = largest;
        UNROLL for (u32 n = 0; n < KEY_FRAGMENTS; n++) {
            UNROLL for (u32 i = 0; i < SUMS; i++) {
                u32 seen = first_key + n * FRAGMENT + row_of_sum(i);
                bool is_hidden = seen > newest_seen(batch, tile, token) || seen < oldest_seen(tile.first_position + token);
                scores[n][i] = is_hidden ? MINUS_INFINITY : soft_capped(scores[n][i]);
                if (BIAS_ENTRIES > 0) scores[n][i] += bias_at(batch.biases_of(tile.first_token + token, tile.head), tile.first_position + token, seen);
                raised = fmaxf(raised, scores[n][i]);
            }
        }

        raised = column_reduce(raised, Max());
        float fade = exp2f(largest - raised);
        largest = raised;
        total *= fade;
        UNROLL for (u32 d = 0; d < HEAD_FRAGMENTS; d++) sums[d] *= fade;
        UNROLL for (u32 n = 0; n < KEY_FRAGMENTS; n++) {
            UNROLL for (u32 i = 0; i < SUMS; i++) total += scores[n][i] = exp2f(scores[n][i] - raised);
            Operand<f16> shares = operand_from_sums(scores[n]);
            UNROLL for (u32 d = 0; d < HEAD_FRAGMENTS; d++) {
                const u16* of_element = staged_values[slice_start + d * FRAGMENT + lane_in_group()];
                multiply_add(sums[d], load_operand<f16>(of_element + n * FRAGMENT), shares);
                limit_loads_ahead(d);
            }
        }
    }

    float inverse = 1.0f / with_sink(column_reduce(total, Sum()), largest, sinks, tile.head);
    if (wave_token + lane_in_group() >= tile.tokens) return;
    UNROLL for (u32 at = 0; at < SUMS * HEAD_FRAGMENTS; at++) {
        out[start + at / SUMS * FRAGMENT + row_of_sum(at % SUMS)] = round_to<OUTPUT>(sums[at / SUMS][at % SUMS] * inverse);
    }
}
