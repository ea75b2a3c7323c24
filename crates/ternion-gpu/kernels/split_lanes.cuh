// Walks the context with plain arithmetic. A key is spread over KEY_LANES lanes, each with every KEY_LANESth octet.

constexpr u32 KEY_LANES = least_of(SPAN / 8, WARP), OCTETS = SPAN / 8 / KEY_LANES, TEAMS = THREADS / KEY_LANES;
// The keys that each lane has in flight, and that the block takes at a time.
constexpr u32 KEYS = 4 / OCTETS, PASS = TEAMS * KEYS;

typedef float Query;

struct Walker {
    Run<1> key[KEYS][OCTETS], value[KEYS][OCTETS];
    // The lanes of a warp share `largest`, so that their sums can simply be added at the end.
    float largest[GROUP], total[GROUP] = {}, sums[GROUP][8 * OCTETS] = {};
    u32 team = threadIdx.x / KEY_LANES, part = threadIdx.x % KEY_LANES;

    __device__ void load(const Context& context, u32 first) {
        UNROLL for (u32 i = 0; i < KEYS; i++) {
            u32 position = first + i * TEAMS + team;
            context.load(key[i], 0, position, context.slot(position), part, KEY_LANES);
            context.load(value[i], 1, position, context.slot(position), part, KEY_LANES);
        }
    }

    // The first pass has been loaded.
    __device__ void walk(const Context& context, u32 start, Staged<Query>& staged) {
        UNROLL for (u32 head = 0; head < GROUP; head++) largest[head] = NO_SCORE;
        for (u32 first = start; first < context.end; first += PASS) {
            if (first > start) load(context, first);
            UNROLL for (u32 i = 0; i < KEYS; i++) {
                context.patch(key[i], staged.newest_store(0), first + i * TEAMS + team, part, KEY_LANES);
                context.patch(value[i], staged.newest_store(1), first + i * TEAMS + team, part, KEY_LANES);
            }
            UNROLL for (u32 head = 0; head < GROUP; head++) absorb(head, &staged.queries[head][part], context, first);
        }
    }

    __device__ void absorb(u32 head, const Pack<float, 8>* staged, const Context& context, u32 first) {
        Pack<float, 8> query[OCTETS];
        UNROLL for (u32 i = 0; i < OCTETS; i++) query[i] = staged[i * KEY_LANES];
        float scores[KEYS], raised = largest[head];
        UNROLL for (u32 i = 0; i < KEYS; i++) {
            float score = 0.0f;
            UNROLL for (u32 at = 0; at < 8 * OCTETS; at++) score += query[at / 8].at[at % 8] * key[i][at / 8][at % 8];
            score = soft_capped(warp_reduce<KEY_LANES>(score, Sum()));
            if (BIAS_ENTRIES > 0) score += context.bias(head, first + i * TEAMS + team);
            scores[i] = context.is_seen(first + i * TEAMS + team) ? score : MINUS_INFINITY;
            raised = fmaxf(raised, scores[i]);
        }
        UNROLL for (u32 mask = KEY_LANES; mask < WARP; mask *= 2) raised = fmaxf(raised, from_lane_xor(raised, mask));
        float fade = exp2f(largest[head] - raised);
        largest[head] = raised;
        total[head] *= fade;
        UNROLL for (u32 at = 0; at < 8 * OCTETS; at++) sums[head][at] *= fade;
        UNROLL for (u32 i = 0; i < KEYS; i++) {
            float share = exp2f(scores[i] - raised);
            total[head] += share;
            UNROLL for (u32 at = 0; at < 8 * OCTETS; at++) sums[head][at] += share * value[i][at / 8][at % 8];
        }
    }

    // Writes the warp's result for each head.
    __device__ void finish(Partial* partials) {
        UNROLL for (u32 head = 0; head < GROUP; head++) {
            UNROLL for (u32 mask = KEY_LANES; mask < WARP; mask *= 2) {
                total[head] += from_lane_xor(total[head], mask);
                UNROLL for (u32 at = 0; at < 8 * OCTETS; at++) sums[head][at] += from_lane_xor(sums[head][at], mask);
            }
            if (threadIdx.x % WARP >= KEY_LANES) continue;
            UNROLL for (u32 at = 0; at < 8 * OCTETS; at++) partials[head].sum(8 * (at / 8 * KEY_LANES + part) + at % 8) = sums[head][at];
            if (part == 0) partials[head].largest = largest[head], partials[head].total = total[head];
        }
    }
};
