// Fused sampling, by rejection. A token is drawn by Gumbel-max and tested against the settings. If it fails, so do all
// with a logit no larger, and the next is drawn from the rest with the same noise. The first to pass is therefore the
// one that filtering first would give.
//
// The grid's first axis is the rows. A row is cut into at most THREADS cells of `cell_width` logits. The blocks along
// the second axis, at most WARP of them, survey the cells. The last to finish carries on with a thread for each cell,
// and reads again only the cells that can matter.

constexpr u32 WARPS = THREADS / WARP;
// What a warp loads of a cell at once. It divides `cell_width`.
constexpr u32 RUN = 4 * WARP;
// After this many the cutoff is selected, which costs about as much as they did.
constexpr u32 MOST_REJECTIONS = 8;
constexpr float F32_MAX = 0x1.fffffep127f;

struct alignas(16) Cell {
    // Infinite if a logit is NaN. The next two are relative to it.
    float largest;
    float mass;
    // No token's `exp(score)` exceeds it, since the noise is at most `-ln(uniform)`.
    float ceiling;
    // The token that sets the ceiling, and so most likely the cell's best.
    u32 favourite;
};

struct Tally {
    u32 count;
    float mass;
};

struct Row {
    const float* logits;
    u32 vocabulary, cell_width;
    Noise noise;
    // Turns a difference of logits into a power of two. It is finite, so that no difference stays none.
    float rate;

    __device__ Row(const float* logits, u32 vocabulary, u32 cell_width, const Settings& settings)
        : logits(logits), vocabulary(vocabulary), cell_width(cell_width), noise(settings),
          rate(fminf(LOG2_E / settings.temperature, F32_MAX)) {}

    __device__ u32 cells() const { return div_ceil(vocabulary, cell_width); }
    __device__ float logit(u32 token) const { return token < vocabulary ? logits[token] : MINUS_INFINITY; }
    __device__ float mass(float logit, float largest) const { return exp2f((logit - largest) * rate); }

    // A warp visits those of the cells `first + i * WARPS` that have bit `i` of `wanted`, loading CELLS of them at once.
    template <u32 CELLS, class Visit> __device__ __forceinline__ void for_each_in(u32 first, u32 wanted, Visit visit) const {
        for (u32 run = threadIdx.x % WARP; run < cell_width; run += RUN) {
            auto token = [&](u32 i, u32 j) { return (first + i * WARPS) * cell_width + run + j * WARP; };
            float loaded[CELLS][RUN / WARP];
            UNROLL for (u32 i = 0; i < CELLS; i++) {
                UNROLL for (u32 j = 0; j < RUN / WARP; j++) loaded[i][j] = wanted >> i & 1 ? logit(token(i, j)) : 0.0f;
            }
            UNROLL for (u32 i = 0; i < CELLS; i++) {
                if (wanted >> i & 1) UNROLL for (u32 j = 0; j < RUN / WARP; j++) visit(token(i, j), loaded[i][j]);
            }
        }
    }

    // By a warp, and with no logarithm.
    __device__ __forceinline__ Cell survey(u32 cell) const {
        float largest = MINUS_INFINITY, total = 0.0f;
        for_each_in<1>(cell, 1, [&](u32, float logit) { largest = fmaxf(largest, logit != logit ? -MINUS_INFINITY : logit); });
        largest = warp_reduce(largest, Max());
        u64 rank = 0;
        for_each_in<1>(cell, 1, [&](u32 token, float logit) {
            // A cell whose tokens are all masked has no mass.
            float share = mass(logit, fmaxf(largest, -F32_MAX));
            total += share;
            rank = Higher()(rank, rank_of(share / noise.uniform(token), token));
        });
        Best best = warp_reduce(rank, Higher());
        return {largest, warp_reduce(total, Sum()), best.value, best.token};
    }
};

// Neighbouring cells go to different warps, since likely tokens tend to have neighbouring ids.
DEVICE u32 own_cell() { return threadIdx.x % WARP * WARPS + threadIdx.x / WARP; }

// A row and its survey, as one block holds them. The whole block calls each function, and gets the same result.
struct Sampler {
    Row row;
    Cell cell;
    float largest;

    // Visits the cells whose threads want it, in a fixed order.
    template <u32 CELLS, class Visit> __device__ __forceinline__ void revisit(bool wanted, Visit visit) const {
        u32 of_warp = warp_reduce((u32)wanted << threadIdx.x % WARP, Sum());
        for (u32 first = threadIdx.x / WARP; of_warp; first += CELLS * WARPS, of_warp >>= CELLS) {
            if (of_warp % (1 << CELLS)) row.for_each_in<CELLS>(first, of_warp, visit);
        }
    }

    // Of the logits from `least` up, which is above minus infinity.
    __device__ __forceinline__ Tally tally(float least) const {
        Tally mine = {};
        revisit<4>(cell.largest >= least, [&](u32, float logit) {
            mine.count += logit >= least;
            mine.mass += logit >= least ? row.mass(logit, largest) : 0.0f;
        });
        return {block_reduce(mine.count, 0u, Sum()), block_reduce(mine.mass, 0.0f, Sum())};
    }

    // The kept token with the best score.
    __device__ __forceinline__ u32 draw(const Kept& kept) const {
        // Covers the rounding in a ceiling.
        constexpr float SLACK = 1e-3f;
        u64 rank = rank_of(MINUS_INFINITY, NO_TOKEN);
        auto consider = [&](u32 token, float logit) {
            float scaled = kept.scaled(logit);
            if (scaled > MINUS_INFINITY) rank = Higher()(rank, rank_of(scaled + row.noise.gumbel(token), token));
        };
        consider(cell.favourite, row.logit(cell.favourite));
        float bar = Best(block_reduce(rank, 0ull, Higher())).value;
        revisit<1>(kept.scaled(cell.largest) + logf(cell.ceiling) + SLACK > bar, consider);
        return Best(block_reduce(rank, 0ull, Higher())).token;
    }

    __device__ __forceinline__ u32 sample(const Settings& settings) const {
        Kept kept(settings, largest);
        bool has_top_k = settings.has_top_k(row.vocabulary), has_top_p = settings.top_p < 1.0f;
        // Each of the best k cells has a logit this large, so top-k keeps none below it.
        if (has_top_k && settings.top_k <= row.cells()) {
            kept.least_logit = kth_largest([&](auto visit) { visit(0, cell.largest); }, settings.top_k);
        }
        float total = 0.0f;
        if (has_top_p && has_top_k) {
            // Top-p takes its share of what top-k keeps, which a bound cannot tell.
            bool wanted = own_cell() < row.cells() && cell.largest >= kept.least_logit;
            kept.least_logit = kth_largest([&](auto visit) { revisit<4>(wanted, visit); }, settings.top_k);
            total = tally(fmaxf(kept.least_logit, -F32_MAX)).mass;
        } else if (has_top_p) {
            total = block_reduce(cell.mass * row.mass(cell.largest, largest), 0.0f, Sum());
        }

        for (u32 rejections = 0;; rejections++) {
            if (rejections == MOST_REJECTIONS) kept.select(row.logits, row.vocabulary, settings);
            u32 token = draw(kept);
            float logit = row.logit(token);
            if (rejections == MOST_REJECTIONS || logit == largest || !(has_top_k || has_top_p)) return token;
            kept.least_logit = float_of(key_of(logit) + 1);
            Tally above = tally(kept.least_logit);
            if ((!has_top_k || above.count < settings.top_k) && (!has_top_p || above.mass < settings.top_p * total)) return token;
        }
    }
};

KERNEL(THREADS) sample(const float* all_logits, const Settings* all_settings, u32* out, Cell* all_cells, u32* arrivals,
                       u32 vocabulary, u32 cell_width) {
    wait_for_inputs();
    Settings settings = all_settings[blockIdx.x];
    Row row(all_logits + (u64)blockIdx.x * vocabulary, vocabulary, cell_width, settings);
    Cell* cells = all_cells + (u64)blockIdx.x * row.cells();
    u32 token;
    if (settings.temperature == 0.0f) {
        u32 share = div_ceil(vocabulary, gridDim.y), first = blockIdx.y * share;
        u64 rank = highest_rank(row.logits, first, least_of(share, vocabulary - first));
        if (gridDim.y > 1) {
            // In place of cells, each block leaves its highest rank.
            u64* ranks = (u64*)cells;
            if (threadIdx.x == 0) ranks[blockIdx.y] = rank;
            if (!arrives_last(arrivals + blockIdx.x, gridDim.y)) return;
            rank = warp_reduce(threadIdx.x < gridDim.y ? ranks[threadIdx.x] : 0ull, Higher());
        }
        token = Best(rank).token;
    } else {
        for (u32 cell = blockIdx.y * WARPS + threadIdx.x / WARP; cell < row.cells(); cell += gridDim.y * WARPS) {
            Cell surveyed = row.survey(cell);
            if (threadIdx.x % WARP == 0) cells[cell] = surveyed;
        }
        if (!arrives_last(arrivals + blockIdx.x, gridDim.y)) return;
        Cell cell = {MINUS_INFINITY, 0.0f, 0.0f, NO_TOKEN};
        if (own_cell() < row.cells()) cell = cells[own_cell()];
        float largest = block_reduce(cell.largest, MINUS_INFINITY, Max());
        token = isinf(largest) ? NO_TOKEN : Sampler{row, cell, largest}.sample(settings);
    }
    if (threadIdx.x == 0) out[blockIdx.x] = token;
}
