// How a warp turns a stage's weights into operands. `prepare_input` gives the tokens the order of `quarter.cuh`.

// One part of one fragment, as the A of its two instructions. Of f32, they are the high and the low halves of the same
// columns, and so are the tokens' two.
struct Operands { uint4 first, second; };

// Where in a stage this lane's quarter of its first row lies.
struct Place {
    u32 slot = slot_of_octet(row_warp(), 0) + lane_row(), t = threadIdx.x % 4;

    // Of the quarter of a plane that starts at `plane` in the span, and has `words` for each lane.
    __device__ u32 codes(u32 octet, u32 span, u32 plane, u32 words) const {
        u32 first = weight_at(slot, (plane + 4 * words * t) % SPAN_BYTES);
        return (SLOT_BYTES == 128 ? first ^ span * SPAN_BYTES : first + span * SPAN_BYTES) + slot_of_octet(0, octet) * SLOT_BYTES;
    }

    // Of the span's first scaling.
    __device__ u32 scalings(u32 octet, u32 step, u32 span) const {
        return SCALINGS_AT + (slot + slot_of_octet(0, octet)) * SLOT_SCALING_BYTES + step * STEP_SCALING_BYTES % 16 + span * SPAN_SCALING_BYTES;
    }

    __device__ float block_scale(Shared stage, u32 octet, u32 step) const {
        u32 bits;
        load_shared<1>(&bits, stage + scalings(octet, step, 0));
        return __uint_as_float(bits);
    }
};

// The warp's weights for one span.
template <bool IS_DIRECT> struct SpanWeights {
    Quarter rows[OCTETS];

    __device__ void load(Shared stage, const Place& place, u32 step, u32 span) {
        UNROLL for (u32 octet = 0; octet < OCTETS; octet++) {
            auto codes = [&](u32 plane, u32 words) { return stage + place.codes(octet, span, plane, words); };
            rows[octet].load(codes, stage + place.scalings(octet, step, span));
        }
    }

    __device__ Operands part(u32 fragment, u32 index) const {
        uint4 upper = rows[fragment].part(index), lower = rows[ROW_FRAGMENTS + fragment].part(index);
        return {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
    }
};

template <> struct SpanWeights<true> {
    const u32 first = kept(weight_at(slot_of_octet(row_warp(), threadIdx.x / 8 % 2 * ROW_FRAGMENTS) + threadIdx.x % 8, threadIdx.x % WARP / 16 * 16));
    Shared stage;

    __device__ void load(Shared next, const Place&, u32, u32) { stage = next; }

    __device__ Operands part(u32 fragment, u32 index) const {
        auto at = [&](u32 half) { return stage + (first ^ (2 * index + half) * 32) + slot_of_octet(0, fragment) * SLOT_BYTES; };
        return {load_matrices<false>(at(0)), load_matrices<false>(at(1))};
    }
};

// Adds one fragment's sums over a step, times the scales of its two rows.
template <u32 FRAGMENTS> DEVICE void add_scaled(Total (*sums)[4], const Total (*of_step)[4], float upper, float lower) {
    UNROLL for (u32 at = 0; at < 4 * FRAGMENTS; at++) sums[at / 4][at % 4] += of_step[at / 4][at % 4] * (at % 4 < 2 ? upper : lower);
}
