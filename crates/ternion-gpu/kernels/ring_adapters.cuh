// The adapters of a link of one token. Each of the first blocks multiplies the input by one row of their down projections as it
// narrows it, and posts that inner column. Every block's finishers read them all before their last tile, by when they have long
// been there. Defines: RANKS, those of all the adapters together; MOST_RANK; and ADAPTER, the type of their weights.

constexpr bool ADAPTED = RANKS > 0;
static_assert(RANKS <= POSTED_WORDS && (!ADAPTED || (TOKENS == 1 && PANELS == 1)));

// Consecutive weights, as whole words. The compiler would take halves apart as each load arrives, and so wait for one at a time.
template <u32 COUNT> struct AdapterRun {
    typedef Pack<u32, COUNT * sizeof(ADAPTER) / 4> Words;
    Words words;

    // Rows are padded, so a run that starts within one is whole.
    static __device__ AdapterRun load(const ADAPTER* from, bool exists) { return {exists ? *(const Words*)from : Words{}}; }
    __device__ float operator[](u32 i) const { return float_in<ADAPTER>(words.at, i); }
};

// The inner column that this block makes.
struct InnerColumn {
    // Null if it makes none.
    const ADAPTER* weights = nullptr;
    const float* own_scale;
    float scale;

    // All the warps that multiply take part. The weights do not wait for the link before.
    __device__ InnerColumn(const Link& link, u32 column) {
        if (!ADAPTED) return;
        UNROLL for (const Adapter& it : link.adapters) {
            if (column < it.rank) weights = (const ADAPTER*)it.down + column * PADDED_COLS, own_scale = it.scales ? it.scales + column : nullptr, scale = it.scale;
            column -= it.rank;
        }
        if (weights) for (u32 col = threadIdx.x * 64 / sizeof(ADAPTER); col < COLS; col += THREADS * 64 / sizeof(ADAPTER)) prefetch(weights + col);
    }

    __device__ AdapterRun<4> load(u32 col) const { return AdapterRun<4>::load(weights + col, weights && col < COLS); }
    __device__ float factor() const { return !weights ? 0.0f : own_scale ? scale * *own_scale : scale; }
};

// A word of zero has not been posted yet, so a zero goes with a minus. It needs no fence, since it tells of nothing but itself.
DEVICE void post(u32* word, float inner) {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" :: "l"(word), "r"(__float_as_uint(inner == 0.0f ? -0.0f : inner)) : "memory");
}

// Each adapter's inner columns, with zeros after them.
typedef float InnerColumns[4][div_ceil(greatest_of(MOST_RANK, 1), 8) * 8];

// All the finishers take part.
DEVICE void collect(InnerColumns& inner, const Link& link, const u32* posted) {
    constexpr u32 PITCH = sizeof(inner[0]) / sizeof(float);
    for (u32 at = finisher_thread(); at < 4 * PITCH; at += FINISHER_THREADS) {
        u32 column = at % PITCH, word = 0;
        bool exists = column < link.adapters[at / PITCH].rank;
        UNROLL for (u32 earlier = 0; earlier < 3; earlier++) column += earlier < at / PITCH ? link.adapters[earlier].rank : 0;
        while (exists && word == 0) asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(posted + column) : "memory");
        inner[at / PITCH][at % PITCH] = __uint_as_float(word);
    }
    sync_finishers();
}

DEVICE const ADAPTER* up_row(const Adapter& adapter, u32 row) { return (const ADAPTER*)adapter.up + (u64)row * COLUMN_MULTIPLE; }

// What a segment's adapter adds to a row that exists.
DEVICE float adapter_term(const InnerColumns& inner, const Link& link, u32 segment, u32 row) {
    const Adapter& adapter = link.adapters[segment];
    float sum = 0.0f;
    _Pragma("unroll 2") for (u32 first = 0; first < MOST_RANK; first += 8) {
        auto weights = AdapterRun<8>::load(up_row(adapter, row) + first, first < adapter.rank);
        UNROLL for (u32 i = 0; i < 8; i++) sum += weights[i] * inner[segment][first + i];
    }
    return sum;
}
