// Walks the context on tensor cores, for up to eight heads at the cost of one. A warp takes 16 keys at a time, straight
// from memory into fragments. The scores are queries by keys, and the sums are values by heads, since one product's
// result is then the other's operand as it lies. HEAD_DIM is 64, 128 or 256 times the SLICES, of which there are one or two.

constexpr u32 PASS = 16 * WALKERS, KEY_OCTETS = HEAD_DIM / SLICES / 32, VALUE_OCTETS = HEAD_DIM / SLICES / 64;
// The octets in a run, which is 16 bytes where a lane has so many.
constexpr u32 KEY_RUN = QUANTIZED ? 2 : 1, VALUE_RUN = least_of(KEY_RUN, VALUE_OCTETS);
static_assert(GROUP <= 8);

typedef f16 Query;

struct Walker {
    // Lane 4g + t has every fourth run of keys g and g + 8, from t on. It has every eighth run, from g on, of the
    // values whose scores it gets: 2t, 2t + 1, 2t + 8 and 2t + 9.
    Run<KEY_RUN> key[2][KEY_OCTETS / KEY_RUN];
    Run<VALUE_RUN> value[4][VALUE_OCTETS / VALUE_RUN];
    // These two are of head g, and the sums are of heads 2t and 2t + 1.
    float largest = NO_SCORE, total = 0.0f, sums[VALUE_OCTETS][4][4] = {};
    u32 g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    // Its first run of a key, and of a value.
    u32 key_run = threadIdx.x / WARP % SLICES * (4 * KEY_OCTETS / KEY_RUN) + t;
    u32 value_run = threadIdx.x / WARP % SLICES * (8 * VALUE_OCTETS / VALUE_RUN) + g;
    // Of the first of the warp's keys in the pass that is loaded next. All 16 lie in one block of the cache, unless they are selected.
    u64 slot;

    __device__ u32 warp_key(u32 first) const { return first + threadIdx.x / WARP / SLICES * 16; }
    __device__ u32 value_key(u32 i) const { return i / 2 * 8 + 2 * t + i % 2; }
    // Where a lane's `i`th octet lies in the head.
    __device__ u32 key_octet(u32 i) const { return (i / KEY_RUN * 4 + key_run) * KEY_RUN + i % KEY_RUN; }
    __device__ u32 value_octet(u32 i) const { return (i / VALUE_RUN * 8 + value_run) * VALUE_RUN + i % VALUE_RUN; }

    // Past the end of the context, it is that of the last 16.
    __device__ u64 slot_in(const Context& context, u32 first) const {
        return context.slot(QUANTIZED ? least_of(warp_key(first), (context.end - 1) / 16 * 16) : warp_key(first));
    }

    __device__ u64 slot_of_key(const Context& context, u32 first, u32 key) const {
        return SELECTED > 0 ? context.slot(warp_key(first) + key) : slot + key;
    }

    // Like `Context::load`. Any code is finite, so where there is no key it is enough that the scale is zero.
    template <u32 COUNT, u32 OCTETS>
    __device__ void load_codes(const Context& context, Run<OCTETS> (&runs)[COUNT], u32 store, u32 first, u32 key, u32 run, u32 stride) const {
        UNROLL for (u32 i = 0; i < COUNT; i++) {
            bool exists = warp_key(first) + key < least_of(context.cached, context.end);
            runs[i] = context.stores[store].read<OCTETS>(slot_of_key(context, first, key), (run + i * stride) * OCTETS, exists);
        }
    }

    // Adds the other warp's part to the scores. Passes take two places in turn, so that one barrier is enough.
    __device__ void join_slices(float (&scores)[2][4], u32 first) const {
        __shared__ Quad parts[2][SLICES > 1 ? THREADS : 1];
        Quad* of_pass = parts[first / PASS % 2];
        of_pass[threadIdx.x] = {{scores[0][0], scores[0][1], scores[1][0], scores[1][1]}};
        sync_team_of_warps<2>(threadIdx.x / (2 * WARP));
        Quad other = of_pass[threadIdx.x ^ WARP];
        UNROLL for (u32 i = 0; i < 4; i++) scores[i / 2][i % 2] += other.at[i];
    }

    __device__ void load_keys(const Context& context, u32 first) {
        UNROLL for (u32 i = 0; i < 2; i++) {
            if (QUANTIZED) load_codes(context, key[i], 0, first, 8 * i + g, key_run, 4);
            else context.load(key[i], 0, warp_key(first) + 8 * i + g, slot_of_key(context, first, 8 * i + g), key_run, 4);
        }
    }

    __device__ void load_values(const Context& context, u32 first) {
        UNROLL for (u32 i = 0; i < 4; i++) {
            if (QUANTIZED) load_codes(context, value[i], 1, first, value_key(i), value_run, 8);
            else context.load(value[i], 1, warp_key(first) + value_key(i), slot_of_key(context, first, value_key(i)), value_run, 8);
        }
        slot = slot_in(context, first + PASS);
    }

    __device__ void load(const Context& context, u32 first) {
        slot = slot_in(context, first);
        load_keys(context, first);
        load_values(context, first);
    }

    // The first pass has been loaded. Each register is loaded again as soon as it has been used.
    __device__ void walk(const Context& context, u32 start, Staged<Query>& staged) {
        uint4 query[KEY_OCTETS];
        UNROLL for (u32 i = 0; i < KEY_OCTETS; i++) query[i] = *(const uint4*)&staged.queries[least_of(g, GROUP - 1)][key_octet(i)];
        for (u32 first = start; warp_key(first) < context.end; first += PASS) {
            float scores[2][4] = {}, biases[4];
            UNROLL for (u32 i = 0; i < 4 && BIAS_ENTRIES > 0; i++) biases[i] = context.bias(least_of(g, GROUP - 1), warp_key(first) + value_key(i));
            // Codes are bound by arithmetic, so they skip what they can. For f16, such branches cost registers and time.
            bool may_have_newest = !QUANTIZED || (INCOMING && warp_key(first) + 16 > context.cached);
            if (may_have_newest) UNROLL for (u32 n = 0; n < 2; n++) context.patch(key[n], staged.newest_store(0), warp_key(first) + 8 * n + g, key_run, 4);
            UNROLL for (u32 i = 0; i < KEY_OCTETS; i++) {
                Octet keys[2] = {key[0][i / KEY_RUN].octet(i % KEY_RUN), key[1][i / KEY_RUN].octet(i % KEY_RUN)};
                UNROLL for (u32 n = 0; n < 2; n++) {
                    mma<f16>(scores[n], {query[i].x, 0, query[i].y, 0}, keys[n].words[0], keys[n].words[1]);
                }
                UNROLL for (u32 n = 0; n < 2; n++) {
                    mma<f16>(scores[n], {query[i].z, 0, query[i].w, 0}, keys[n].words[2], keys[n].words[3]);
                }
            }
            load_keys(context, first + PASS);
            if constexpr (SLICES > 1) join_slices(scores, first);

            float shares[4], raised = largest;
            UNROLL for (u32 i = 0; i < 4; i++) {
                shares[i] = context.is_seen(warp_key(first) + value_key(i)) ? soft_capped(scores[i / 2][i % 2]) : MINUS_INFINITY;
                if (BIAS_ENTRIES > 0) shares[i] += biases[i];
                raised = fmaxf(raised, shares[i]);
            }
            raised = warp_reduce<4>(raised, Max());
            float fade = exp2f(largest - raised), fades[2];
            auto share_fades = [&] { fades[0] = __shfl_sync(~0u, fade, 8 * t), fades[1] = __shfl_sync(~0u, fade, 8 * t + 4); };
            if (!QUANTIZED) share_fades();
            largest = raised;
            total *= fade;
            UNROLL for (float& share : shares) total += share = exp2f(share - raised);

            if (may_have_newest) UNROLL for (u32 i = 0; i < 4; i++) context.patch(value[i], staged.newest_store(1), warp_key(first) + value_key(i), value_run, 8);
            // Late in a long context, the largest score seldom rises.
            if (QUANTIZED && __any_sync(~0u, fade != 1.0f)) {
                share_fades();
                UNROLL for (u32 i = 0; i < 16 * VALUE_OCTETS; i++) sums[i / 16][i / 4 % 4][i % 4] *= fades[i % 2];
            }
            UNROLL for (u32 i = 0; i < VALUE_OCTETS; i++) {
                Octet values[4];
                UNROLL for (u32 n = 0; n < 4; n++) values[n] = value[n][i / VALUE_RUN].octet(i % VALUE_RUN);
                UNROLL for (u32 word = 0; word < 4; word++) {
                    // Rows g and g + 8 are the two elements of a word.
                    auto pair = [&](u32 n, u32 selector) { return __byte_perm(values[n].words[word], values[n + 1].words[word], selector); };
                    if (!QUANTIZED) UNROLL for (u32 j = 0; j < 4; j++) sums[i][word][j] *= fades[j % 2];
                    mma<f16>(sums[i][word], {pair(0, 0x5410), pair(0, 0x7632), pair(2, 0x5410), pair(2, 0x7632)},
                             pack_f16(shares[0], shares[1]), pack_f16(shares[2], shares[3]));
                }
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
            UNROLL for (u32 i = 0; i < 2 * VALUE_OCTETS; i++) {
                const float (*two)[4] = sums[i / 2] + i % 2 * 2;
                partials[2 * t + odd].sums[2 * value_octet(i / 2) + i % 2] = {{two[0][odd], two[0][2 + odd], two[1][odd], two[1][2 + odd]}};
            }
        }
    }
};
