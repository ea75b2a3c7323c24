// What `attention_split.cu` shares with its ways of walking the context.
// Defines: GROUP; WARPS; SLICES, the warps that share a head; ALONE, if the step has one token; and INCOMING: whether the
// token's query and key still have to be normalized and rotated, and its key and value appended.

constexpr u32 THREADS = WARPS * WARP, WALKERS = WARPS / SLICES;
// A head's elements, padded with zeros to a power of two, or to three octets for each lane.
constexpr u32 SPAN = HEAD_DIM <= 32 ? 32 : HEAD_DIM <= 64 ? 64 : HEAD_DIM <= 128 ? 128 : HEAD_DIM <= 256 ? 256 : HEAD_DIM <= 512 ? 512 : 768;

typedef Pack<float, 4> Quad;

// A softmax over part of the context, not yet divided by its total.
struct Partial {
    Quad sums[SPAN / 4];
    alignas(8) float largest;
    float total;

    __device__ float& sum(u32 at) { return sums[at / 4].at[at % 4]; }
};

// The block's token, ready for use.
template <class Query> struct Staged {
    Pack<Query, 8> queries[GROUP][SPAN / 8];
    // Its key and its value, if they are not in the cache yet.
    alignas(16) ELEMENT newest[2][SPAN];
    f16 newest_scales[2][GROUPS];

    __device__ Store newest_store(u32 store) { return {newest[store], newest_scales[store]}; }
};

// The positions that the block attends to.
struct Context {
    const u32* table;
    Store stores[2];
    u32 kv_head, kv_heads;
    // Positions from `cached` on are not in the cache, and those from `end` on are not this block's.
    u32 oldest, cached, end;
    const u32* selected;
    // The relative biases of the block's heads, and the position of their token.
    const float* biases;
    u32 own;

    __device__ bool is_seen(u32 position) const { return position >= oldest && position < end; }
    __device__ u64 slot(u32 position) const { return slot_of(table, true_position(selected, least_of(position, end - 1)), kv_head, kv_heads); }
    __device__ float bias(u32 head, u32 position) const { return bias_at(biases + head * BIAS_ENTRIES, own, position); }

    // Every `stride`th run from `first` on, of the key (0) or the value (1) in `slot`. If that is not to be read, zeros.
    template <u32 COUNT, u32 OCTETS>
    __device__ void load(Run<OCTETS> (&runs)[COUNT], u32 store, u32 position, u64 slot, u32 first, u32 stride) const {
        UNROLL for (u32 i = 0; i < COUNT; i++) {
            u32 octet = (first + i * stride) * OCTETS;
            runs[i] = {};
            if (position < least_of(cached, end) && is_in_head(octet)) runs[i] = stores[store].read<OCTETS>(slot, octet);
        }
    }

    // Completes what `load` gave with the token's own key or value.
    template <u32 COUNT, u32 OCTETS>
    __device__ void patch(Run<OCTETS> (&runs)[COUNT], Store newest, u32 position, u32 first, u32 stride) const {
        if (!INCOMING || position != cached) return;
        UNROLL for (u32 i = 0; i < COUNT; i++) {
            u32 octet = (first + i * stride) * OCTETS;
            if (is_in_head(octet)) runs[i] = newest.read<OCTETS>(0, octet);
        }
    }

    static __device__ bool is_in_head(u32 octet) { return HEAD_DIM == SPAN || 8 * octet < HEAD_DIM; }
};
