// A layer's keys or its values, which all kernels read and write through this file. They are f16, or if QUANTIZED they
// are int8 codes, each standing for code / 128 times the f16 scale of its group.
// Defines: HEAD_DIM, QUANTIZED, ELEMENT, LEAST_SCALE.

constexpr u32 GROUP_ELEMENTS = WARP, GROUPS = div_ceil(HEAD_DIM, GROUP_ELEMENTS);

// Eight f16, as whole words. The compiler would take halves apart as each load arrives, and so wait for one at a time.
struct alignas(16) Octet {
    u32 words[4];
};

DEVICE u32 bits_of(i8 code) { return code & 255; }
DEVICE u32 bits_of(f16 number) { return number.bits; }

// Consecutive octets of one head as they are stored. They lie within a group.
template <u32 OCTETS> struct Run {
    static constexpr u32 WORDS = 2 * OCTETS * sizeof(ELEMENT);
    Pack<u32, WORDS> words;
    u32 scale_bits;

    __device__ float operator[](u32 i) const {
        if (!QUANTIZED) return to_float(f16{(u16)(words.at[i / 2 % WORDS] >> i % 2 * 16)});
        return (i8)(words.at[i / 4] >> i % 4 * 8) * (to_float(f16{(u16)scale_bits}) * (1.0f / 128));
    }

    __device__ Octet octet(u32 i) const {
#if QUANTIZED
        uint2 low = widen_codes(words.at[2 * i], scale_bits), high = widen_codes(words.at[2 * i + 1], scale_bits);
        return {{low.x, low.y, high.x, high.y}};
#else
        return {{words.at[4 * i], words.at[4 * i + 1], words.at[4 * i + 2], words.at[4 * i + 3]}};
#endif
    }
};

// A lane's element of a group, ready to be stored.
struct Encoded {
    ELEMENT element;
    f16 scale;

    // The whole warp takes part.
    __device__ Encoded(float x) {
#if QUANTIZED
        // These bits are ordered like the magnitudes, with NaN last. The comparisons keep a NaN.
        float wanted = __uint_as_float(warp_max(__float_as_uint(fabsf(x)))) * (128.0f / 127);
        scale = saturate_to_f16(wanted < LEAST_SCALE ? LEAST_SCALE : wanted);
        element = __float2int_rn(fminf(fmaxf(x * 128.0f / to_float(scale), -127.0f), 127.0f));
#else
        element = saturate_to_f16(x);
#endif
    }
};

struct Store {
    ELEMENT* elements;
    f16* scales;

    // One element, of heads of any width.
    template <u32 DIM> __device__ float at(u64 slot, u32 index) const {
        float number = to_float(elements[slot * DIM + index]);
        if (!QUANTIZED) return number;
        return number * (to_float(scales[slot * div_ceil(DIM, GROUP_ELEMENTS) + index / GROUP_ELEMENTS]) * (1.0f / 128));
    }

    // From an octet that starts within the head, with zeros past its end. Codes that are not `scaled` count as zeros.
    template <u32 OCTETS> __device__ Run<OCTETS> read(u64 slot, u32 first_octet, bool scaled = true) const {
        Run<OCTETS> run = {};
        const ELEMENT* head = elements + slot * HEAD_DIM;
        if constexpr (HEAD_DIM % (8 * OCTETS) == 0) {
            run.words = *(const Pack<u32, Run<OCTETS>::WORDS>*)(head + 8 * first_octet);
        } else {
            constexpr u32 PER_WORD = 4 / sizeof(ELEMENT);
            Pack<ELEMENT, 8 * OCTETS> pack = load_pack<8 * OCTETS, HEAD_DIM>(head, 8 * first_octet);
            UNROLL for (u32 i = 0; i < 8 * OCTETS; i++) run.words.at[i / PER_WORD] |= bits_of(pack.at[i]) << i % PER_WORD * (32 / PER_WORD);
        }
        if (QUANTIZED && scaled) run.scale_bits = scales[slot * GROUPS + 8 * first_octet / GROUP_ELEMENTS].bits;
        return run;
    }

    __device__ void write(u64 slot, u32 index, Encoded encoded) const {
        if (index >= HEAD_DIM) return;
        elements[slot * HEAD_DIM + index] = encoded.element;
        if (QUANTIZED && index % GROUP_ELEMENTS == 0) scales[slot * GROUPS + index / GROUP_ELEMENTS] = encoded.scale;
    }
};
