// E4M3 weights. A row is its CODE_BYTES of codes, and then an f32 scale: for the whole row, or if BLOCKED for every 128
// columns. Where a code is NaN its scale is too, so kernels need not look for those.
//
// Kernels apply a block's scale as they read its codes, and a row's to the finished sum.

constexpr u32 BLOCK_COLS = 128;

// What `widen_e4m3` multiplies by. Without the instruction, the bits only move, and so keep their smaller exponent.
#if __CUDA_ARCH__ >= 890
constexpr float E4M3_GAIN = 1.0f;
#else
constexpr float E4M3_GAIN = 1.0f / 256;
#endif

// What the weights have been multiplied by, once they are f16.
constexpr float WIDENED_GAIN = BLOCKED ? F16_GAIN : 1.0f;

// Two codes as two f16, exactly.
DEVICE u32 widen_e4m3(u16 codes) {
#if __CUDA_ARCH__ >= 890
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
    return pair;
#else
    u32 spread = (codes & 0xffu) << 8 | (codes & 0xff00u) << 16;
    return (spread & 0x80008000) | (spread >> 1 & 0x3f803f80);
#endif
}

DEVICE const float* scales_of(const char* row) { return (const float*)(row + CODE_BYTES); }

// Eight weights of a row, from a multiple of eight columns on.
struct CodedOctet {
    uint2 codes;
    float scale;

    __device__ void load(const char* row, u32 col) {
        codes = load_weights((const uint2*)(row + col));
        if (BLOCKED) scale = scales_of(row)[col / BLOCK_COLS];
    }

    __device__ float operator[](u32 i) const {
        u32 pair = widen_e4m3((i < 4 ? codes.x : codes.y) >> i / 2 % 2 * 16);
        return to_float(f16{(u16)(pair >> i % 2 * 16)}) * ((BLOCKED ? scale : 1.0f) / E4M3_GAIN);
    }
};
