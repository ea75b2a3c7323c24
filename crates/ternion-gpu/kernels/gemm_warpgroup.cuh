// The steps of `gemm.cu` on Hopper's instructions. Each part's weights are unpacked while the last part is multiplied.

static_assert(ROW_WARPS % 4 == 0 && TOKEN_WARPS == 1);

// The steps that other warps may still be reading once this one has the next.
constexpr u32 LAGGING = 1;

struct Multiplier {
    Sums sums = {};
    WarpWeights weights;
    // The part that is multiplied next.
    Operands next[ROW_FRAGMENTS];

    __device__ void unpack(u32 part) {
        UNROLL for (u32 i = 0; i < ROW_FRAGMENTS; i++) next[i] = weights.part(i, part), hold(next[i].first), hold(next[i].second);
    }

    // The first step's weights have been loaded.
    __device__ void begin() { unpack(0), hold(sums); }

    // A branch in `refill` or `load_next` would make the compiler run the instructions one at a time.
    template <class Refill, class LoadNext> __device__ void step(TokenPanels tokens, u32, Refill refill, LoadNext load_next) {
        UNROLL for (u32 part = 0; part < PARTS; part++) {
            begin_products();
            UNROLL for (u32 i = 0; i < ROW_FRAGMENTS; i++) {
                warpgroup_mma<WEIGHT, TOKEN_FRAGMENTS>(sums[i], next[i].first, describe(tokens, 0, 4 * part));
                warpgroup_mma<WEIGHT, TOKEN_FRAGMENTS>(sums[i], next[i].second, describe(tokens, 0, 4 * part + 2));
            }
            end_product_group();
            if (part == 0) refill();
            if (part > 0) wait_for_products<1>();
            if (part == PARTS - 1) load_next();
            unpack((part + 1) % PARTS);
        }
        // The compiler keeps an instruction's operands from being overwritten only until the end of a loop's body.
        wait_for_products<0>();
        hold(sums);
    }
};
