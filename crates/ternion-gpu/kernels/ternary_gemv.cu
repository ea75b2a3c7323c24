// Ternary weights times int8 activations, for one token or a few. A team of TEAM lanes takes ROWS rows, and a lane every TEAMth
// run of RUN words of each. The weights are loaded into registers before the kernel waits, so they arrive while the kernel before it
// still runs. Defines: INPUT, TEAM, ROWS, RUN, WARPS, and PREPARED: whether `prepare_input` has quantized the
// tokens. If not, there is one token, and every block quantizes it for itself.

constexpr u32 THREADS = WARPS * WARP;
constexpr u32 WORDS = PADDED_COLS / 16, RUNS = WORDS / RUN;
constexpr u32 STEPS = div_ceil(RUNS, TEAM);
// Up to 40 words a lane are loaded ahead, and the rest of a wider row as it is needed.
constexpr u32 HELD_STEPS = least_of(STEPS, 40 / (RUN * ROWS * MATRICES));
static_assert(WORDS % RUN == 0 && (RUN == 1 || !PREPARED));

#if RUN == 1
typedef u32 Run;
DEVICE u32 word_of(Run run, u32) { return run; }
#else
typedef uint4 Run;
DEVICE u32 word_of(Run run, u32 i) { return i == 0 ? run.x : i == 1 ? run.y : i == 2 ? run.z : run.w; }
#endif

// Where the inputs for a word of weights lie. Those that a team reads together are neighbours, and so in different banks.
DEVICE u32 place_of(u32 run, u32 word) { return word * RUNS + run; }

struct StepWeights { Run runs[MATRICES][ROWS]; };

DEVICE StepWeights load_step(const Tile& tile, u32 run) {
    StepWeights step = {};
    UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
        const Run* first = (const Run*)tile.of[matrix].weights + (u64)tile.first_row * RUNS + run;
        UNROLL for (u32 row = 0; row < ROWS; row++) {
            if (run < RUNS && tile.first_row + row < tile.rows) step.runs[matrix][row] = load_weights(first + row * RUNS);
        }
    }
    return step;
}

DEVICE int dot16(u32 weights, uint4 codes, int sum) {
    sum = dot4(weights & 0x03030303, codes.x, sum);
    sum = dot4(weights >> 2 & 0x03030303, codes.y, sum);
    sum = dot4(weights >> 4 & 0x03030303, codes.z, sum);
    return dot4(weights >> 6 & 0x03030303, codes.w, sum);
}

// The tile's sums for one token. Lane r gets those of row r.
DEVICE PerMatrix multiply(const Tile& tile, const StepWeights (&held)[HELD_STEPS], const uint4* codes) {
    u32 lane = threadIdx.x % TEAM;
    int sums[MATRICES][ROWS] = {}, code_sum = 0;
    auto accumulate = [&](const StepWeights& weights, u32 run) {
        if (run >= RUNS) return;
        // Left alone, the compiler loads the inputs of every step before the first product, and runs out of registers.
        if constexpr (RUN > 1) pin(sums[MATRICES - 1][ROWS - 1]), pin(code_sum), pin(run);
        UNROLL for (u32 word = 0; word < RUN; word++) {
            uint4 x = codes[place_of(run, word)];
            code_sum = dot16(0x55555555, x, code_sum);
            UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
                UNROLL for (u32 row = 0; row < ROWS; row++) {
                    sums[matrix][row] = dot16(word_of(weights.runs[matrix][row], word), x, sums[matrix][row]);
                }
            }
        }
    };
    UNROLL for (u32 step = 0; step < HELD_STEPS; step++) accumulate(held[step], step * TEAM + lane);
    _Pragma("unroll 4") for (u32 step = HELD_STEPS; step < STEPS; step++) {
        accumulate(load_step(tile, step * TEAM + lane), step * TEAM + lane);
    }
    PerMatrix mine = {};
    UNROLL for (u32 matrix = 0; matrix < MATRICES; matrix++) {
        UNROLL for (u32 row = 0; row < ROWS; row++) {
            int own = sums[matrix][row] - code_sum;
            int sum = TEAM == WARP ? warp_sum(own) : warp_reduce<TEAM>(own, Sum());
            if (lane == row) mine.at[matrix] = sum;
        }
    }
    return mine;
}

KERNEL(THREADS) ternary_gemv(Product product, const INPUT* x, const float* norm, const Prepared* prepared, u32 tokens, float eps) {
    u32 lane = threadIdx.x % TEAM, team = threadIdx.x / TEAM;
    Tile tile = locate<ROWS>(product, blockIdx.x * (THREADS / TEAM) + team);
    u32 my_row = lane < ROWS ? tile.first_row + lane : tile.rows;
    StepWeights held[HELD_STEPS];
    UNROLL for (u32 step = 0; step < HELD_STEPS; step++) held[step] = load_step(tile, step * TEAM + lane);

#if PREPARED
    wait_for_inputs();
    for (u64 token = blockIdx.y; token < tokens; token += gridDim.y) {
        // Unpacked once for all the tokens, the weights would need four times the registers.
        UNROLL for (StepWeights& step : held) UNROLL for (auto& rows : step.runs) UNROLL for (u32& word : rows) pin(word);
        RowTerms row_terms = load_terms(tile, 0, token, my_row);
        float step = prepared[token].step;
        store(tile, token, my_row, multiply(tile, held, (const uint4*)x + token * WORDS), step, row_terms);
    }
#else
    constexpr u32 QUADS = div_ceil(PADDED_COLS / 4, THREADS);
    __shared__ uint4 codes[WORDS];
    __shared__ RowStatistics of_warp[WARPS];
    Quad quads[QUADS];
    UNROLL for (u32 i = 0; i < QUADS; i++) quads[i] = load_norm(norm, 4 * (i * THREADS + threadIdx.x));
    wait_for_inputs();

    RowStatistics statistics = {};
    UNROLL for (u32 i = 0; i < QUADS; i++) {
        quads[i] = statistics.weigh(load_pack<4, COLS>(x, 4 * (i * THREADS + threadIdx.x)), quads[i]);
    }
    RowTerms row_terms = load_terms(tile, 0, 0, my_row);
    statistics = {warp_reduce(statistics.squares, Sum()), warp_reduce(statistics.largest, Max())};
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = statistics;
    __syncthreads();
    statistics = {};
    UNROLL for (u32 other = 0; other < WARPS; other++) {
        statistics = {statistics.squares + of_warp[other].squares, fmaxf(statistics.largest, of_warp[other].largest)};
    }

    float inverse_root = statistics.inverse_root(eps);
    float scale = int8_scale(statistics.largest * inverse_root) * inverse_root;
    UNROLL for (u32 i = 0; i < QUADS; i++) {
        u32 quad = i * THREADS + threadIdx.x;
        u32 place = RUN == 1 ? quad : 4 * place_of(quad / 4 / RUN, quad / 4 % RUN) + quad % 4;
        if (quad < PADDED_COLS / 4) ((u32*)codes)[place] = quantize_quad(quads[i], scale);
    }
    __syncthreads();
    store(tile, 0, my_row, multiply(tile, held, codes), inverse_root / scale, row_terms);
#endif
}
