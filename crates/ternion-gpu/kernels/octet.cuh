// Eight consecutive weights of any layout, as they are stored, for kernels that use them as f32. Defines: WEIGHT, and
// AFFINE and FP8, which say that those layouts' headers came before.

template <class T> struct Octet {
    uint4 words[sizeof(T) / 2];

    __device__ void load(const char* row, u32 col) {
        UNROLL for (u32 i = 0; i < sizeof(T) / 2; i++) words[i] = load_weights((const uint4*)((const T*)row + col) + i);
    }

    __device__ float operator[](u32 i) const { return to_float(((const T*)words)[i]); }
};

template <> struct Octet<ternary> {
    u32 codes;

    __device__ void load(const char* row, u32 col) { codes = load_weights((const u32*)row + col / 16) >> col % 16 / 2; }

    __device__ float operator[](u32 i) const { return (float)(codes >> (i % 4 * 8 + i / 4 * 2) & 3) - 1.0f; }
};

#if AFFINE || FP8
template <> struct Octet<WEIGHT> : CodedOctet {};
#endif
