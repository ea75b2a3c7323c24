// What `attention_split.cu` shares with its ways of walking the context. Scores are in base two.
// Defines: GROUP, WARPS, and INCOMING: whether the token's query and key still have to be normalized and rotated, and its
// key and value appended.

constexpr u32 THREADS = WARPS * WARP;
// A head's elements, padded with zeros to a power of two.
constexpr u32 SPAN = HEAD_DIM <= 32 ? 32 : HEAD_DIM <= 64 ? 64 : HEAD_DIM <= 128 ? 128 : 256;

typedef Pack<float, 4> Quad;

// Eight f16, as whole words. The compiler would take halves apart as each load arrives, and so wait for one at a time.
struct alignas(16) Octet {
    u32 words[4];

    static __device__ Octet of(const Pack<f16, 8>& halves) {
        Octet octet;
        UNROLL for (u32 i = 0; i < 4; i++) octet.words[i] = halves.at[2 * i].bits | (u32)halves.at[2 * i + 1].bits << 16;
        return octet;
    }

    __device__ float operator[](u32 i) const { return to_float(f16{(u16)(words[i / 2] >> i % 2 * 16)}); }
};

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
    Octet newest[2][SPAN / 8];
};

// The positions that the block attends to.
struct Context {
    const u32* table;
    const f16* stores[2];
    u32 kv_head, kv_heads;
    // Positions from `cached` on are not in the cache, and those from `end` on are not this block's.
    u32 oldest, cached, end;

    __device__ bool is_seen(u32 position) const { return position >= oldest && position < end; }
    __device__ u64 slot(u32 position) const { return slot_of(table, least_of(position, end - 1), kv_head, kv_heads); }

    // Every `stride`th octet from `first` on, of the key (0) or the value (1) in `slot`. If that is not to be read, zeros.
    template <u32 COUNT> __device__ void load(Octet (&octets)[COUNT], u32 store, u32 position, u64 slot, u32 first, u32 stride) const {
        UNROLL for (u32 i = 0; i < COUNT; i++) {
            u32 at = first + i * stride;
            octets[i] = {};
            if (position >= least_of(cached, end) || (HEAD_DIM < SPAN && 8 * at >= HEAD_DIM)) continue;
            if constexpr (HEAD_DIM % 8 == 0) octets[i] = ((const Octet*)(stores[store] + slot))[at];
            else octets[i] = Octet::of(load_pack<8, HEAD_DIM>(stores[store] + slot, 8 * at));
        }
    }

    // Completes what `load` gave with the token's own key or value.
    template <u32 COUNT> __device__ void patch(Octet (&octets)[COUNT], const Octet* newest, u32 position, u32 first, u32 stride) const {
        if (INCOMING && position == cached) UNROLL for (u32 i = 0; i < COUNT; i++) octets[i] = newest[first + i * stride];
    }
};
