// A team of threads takes a row: part of a warp for a narrow one, or the whole block for a wide one. Each thread has
// every TEAMth quad of four columns. Defines: COLS, TEAM, THREADS.

constexpr u32 TEAMS = THREADS / TEAM;
constexpr u32 QUADS = div_ceil(COLS, 4 * TEAM);
// Whether a thread's share of a row fits in registers. If not, each pass reads it again.
constexpr bool HELD = QUADS <= 4;
static_assert(TEAM <= WARP || TEAMS == 1);

typedef Pack<float, 4> Quad;

#define FOR_EACH_QUAD(i) _Pragma("unroll 4") for (u32 i = 0; i < QUADS; i++)
#define FOR_EACH_OF_QUAD(j) UNROLL for (u32 j = 0; j < 4; j++)
// Loops past the grid. The teams of a block go round together, so `row` may lie past the end.
#define FOR_EACH_TEAM_ROW(row, rows) \
    for (u64 row = team_index(); row - threadIdx.x / TEAM < (rows); row += (u64)gridDim.x * TEAMS)

DEVICE u64 team_index() { return (u64)blockIdx.x * TEAMS + threadIdx.x / TEAM; }
DEVICE u32 first_column(u32 quad) { return 4 * (quad * TEAM + threadIdx.x % TEAM); }

// Every thread gets the sum of its team's values, over COLS.
DEVICE float team_mean(float value) {
    if constexpr (TEAM <= WARP) return warp_reduce<TEAM>(value, Sum()) / COLS;
    else return block_reduce(value, 0.0f, Sum()) / COLS;
}

// This thread's share of a row, as floats. Past the row's end, and in a row that does not exist, they are zero.
template <class T> struct Row {
    const T* start;
    bool exists;
    Quad held[HELD ? QUADS : 1];

    __device__ Row(const T* start, bool exists) : start(start), exists(exists) {
        if constexpr (HELD) FOR_EACH_QUAD(i) held[i] = load(i);
    }

    __device__ Quad load(u32 i) const {
        Pack<T, 4> stored = load_pack<4, COLS>(start, exists ? first_column(i) : COLS);
        Quad wide;
        FOR_EACH_OF_QUAD(j) wide.at[j] = to_float(stored.at[j]);
        return wide;
    }

    __device__ Quad operator[](u32 i) const { return HELD ? held[i] : load(i); }

    __device__ float mean() const {
        float sum = 0.0f;
        FOR_EACH_QUAD(i) {
            Quad x = (*this)[i];
            sum += (x.at[0] + x.at[1]) + (x.at[2] + x.at[3]);
        }
        return team_mean(sum);
    }
};

template <class T> DEVICE void store_quad(T* row, u32 i, Quad x) {
    u32 first = first_column(i);
    Pack<T, 4> narrow;
    FOR_EACH_OF_QUAD(j) narrow.at[j] = round_to<T>(x.at[j]);
    if constexpr (COLS % 4 == 0) {
        if (first < COLS) *(Pack<T, 4>*)(row + first) = narrow;
    } else {
        FOR_EACH_OF_QUAD(j) if (first + j < COLS) row[first + j] = narrow.at[j];
    }
}

// A row, less its mean if `centred`, over the root of what is then its mean square. The mean is taken first, since
// the difference of two large moments would cancel.
template <class T> struct Normalized {
    Row<T> row;
    float mean, inverse_root = 1.0f;

    __device__ Normalized(Row<T> x, bool centred, float eps) : row(x), mean(centred ? x.mean() : 0.0f) {
        float squares = 0.0f;
        FOR_EACH_QUAD(i) {
            Quad deviation = (*this)[i];
            FOR_EACH_OF_QUAD(j) squares += deviation.at[j] * deviation.at[j];
        }
        inverse_root = rsqrtf(team_mean(squares) + eps);
    }

    __device__ Quad operator[](u32 i) const {
        Quad x = row[i];
        FOR_EACH_OF_QUAD(j) x.at[j] = first_column(i) + j < COLS ? (x.at[j] - mean) * inverse_root : 0.0f;
        return x;
    }
};

// `x` times a weight that may be absent.
template <class T> DEVICE Quad weigh(Quad x, const Row<T>& weight, u32 i) {
    Quad factors = weight[i];
    FOR_EACH_OF_QUAD(j) x.at[j] *= weight.exists ? factors.at[j] : 1.0f;
    return x;
}
