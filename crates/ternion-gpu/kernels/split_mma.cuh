// Walks the context on tensor cores, for up to eight heads at the cost of one. A warp takes 16 keys at a time, straight
// from memory into fragments. The scores are queries by keys, and the sums are values by heads, since one product's
// result is then the other's operand as it lies. HEAD_DIM is 64, 128 or 256.

constexpr u32 PASS = 16 * WARPS, KEY_LOADS = HEAD_DIM / 32, VALUE_LOADS = HEAD_DIM / 64;
static_assert(GROUP <= 8);

typedef f16 Query;

struct Walker {
    // Lane 4g + t has every fourth chunk of keys g and g + 8, from t on. It has every eighth chunk, from g on, of the
    // values whose scores it gets: 2t, 2t + 1, 2t + 8 and 2t + 9.
    Octet key[2][KEY_LOADS], value[4][VALUE_LOADS];
    // These two are of head g, and the sums are of heads 2t and 2t + 1.
    float largest = NO_SCORE, total = 0.0f, sums[VALUE_LOADS][4][4] = {};
    u32 g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    // Of the first of the warp's keys in the pass that is loaded next. All 16 lie in one block of the cache.
    u64 slot;

    __device__ u32 warp_key(u32 first) const { return first + threadIdx.x / WARP * 16; }
    __device__ u32 value_key(u32 i) const { return i / 2 * 8 + 2 * t + i % 2; }

    __device__ void load_keys(const Context& context, u32 first) {
        UNROLL for (u32 i = 0; i < 2; i++) context.load(key[i], 0, warp_key(first) + 8 * i + g, slot + (8 * i + g) * HEAD_DIM, t, 4);
    }

    __device__ void load_values(const Context& context, u32 first) {
        UNROLL for (u32 i = 0; i < 4; i++) {
            context.load(value[i], 1, warp_key(first) + value_key(i), slot + value_key(i) * HEAD_DIM, g, 8);
        }
        slot = context.slot(warp_key(first + PASS));
    }

    __device__ void load(const Context& context, u32 first) {
        slot = context.slot(warp_key(first));
        load_keys(context, first);
        load_values(context, first);
    }

    // The first pass has been loaded. Each register is loaded again as soon as it has been used.
    __device__ void walk(const Context& context, u32 start, const Staged<Query>& staged) {
        uint4 query[KEY_LOADS];
        UNROLL for (u32 i = 0; i < KEY_LOADS; i++) query[i] = *(const uint4*)&staged.queries[least_of(g, GROUP - 1)][4 * i + t];
        for (u32 first = start; warp_key(first) < context.end; first += PASS) {
            float scores[2][4] = {};
            UNROLL for (u32 n = 0; n < 2; n++) context.patch(key[n], staged.newest[0], warp_key(first) + 8 * n + g, t, 4);
            UNROLL for (u32 i = 0; i < KEY_LOADS; i++) {
                UNROLL for (u32 n = 0; n < 2; n++) {
                    mma<f16>(scores[n], {query[i].x, 0, query[i].y, 0}, key[n][i].words[0], key[n][i].words[1]);
                }
                UNROLL for (u32 n = 0; n < 2; n++) {
                    mma<f16>(scores[n], {query[i].z, 0, query[i].w, 0}, key[n][i].words[2], key[n][i].words[3]);
                }
            }
            load_keys(context, first + PASS);

            float shares[4], raised = largest;
            UNROLL for (u32 i = 0; i < 4; i++) {
                shares[i] = context.is_seen(warp_key(first) + value_key(i)) ? scores[i / 2][i % 2] : MINUS_INFINITY;
                raised = fmaxf(raised, shares[i]);
            }
            raised = warp_reduce<4>(raised, Max());
            float fade = exp2f(largest - raised), fades[2] = {__shfl_sync(~0u, fade, 8 * t), __shfl_sync(~0u, fade, 8 * t + 4)};
            largest = raised;
            total *= fade;
            UNROLL for (float& share : shares) total += share = exp2f(share - raised);

            UNROLL for (u32 i = 0; i < 4; i++) context.patch(value[i], staged.newest[1], warp_key(first) + value_key(i), g, 8);
            UNROLL for (u32 i = 0; i < 4 * VALUE_LOADS; i++) {
                // Rows g and g + 8 are the two elements of a word.
                auto pair = [&](u32 n, u32 selector) {
                    return __byte_perm(value[n][i / 4].words[i % 4], value[n + 1][i / 4].words[i % 4], selector);
                };
                float (&fragment)[4] = sums[i / 4][i % 4];
                UNROLL for (u32 j = 0; j < 4; j++) fragment[j] *= fades[j % 2];
                mma<f16>(fragment, {pair(0, 0x5410), pair(0, 0x7632), pair(2, 0x5410), pair(2, 0x7632)},
                         pack_f16(shares[0], shares[1]), pack_f16(shares[2], shares[3]));
            }
            load_values(context, first + PASS);
        }
    }

    // Writes the warp's result for each head.
    __device__ void finish(Partial* partials) {
        total = warp_reduce<4>(total, Sum());
        if (t == 0 && g < GROUP) partials[g].largest = largest, partials[g].total = total;
        UNROLL for (u32 odd = 0; odd < 2; odd++) {
            if (2 * t + odd >= GROUP) continue;
            UNROLL for (u32 i = 0; i < 2 * VALUE_LOADS; i++) {
                const float (*two)[4] = sums[i / 2] + i % 2 * 2;
                partials[2 * t + odd].sums[i / 2 * 16 + 2 * g + i % 2] = {{two[0][odd], two[0][2 + odd], two[1][odd], two[1][2 + odd]}};
            }
        }
    }
};
