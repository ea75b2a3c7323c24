// The state that a recurrent op keeps for each sequence. Defines: NO_SLOT, and STATE_WIDTH, the floats in one copy.

struct Sequence {
    u32 first_token, tokens;
    // Null for a sequence that starts from zeros. It may be the same as `after`.
    const float* before;
    float* after;
};

struct State {
    float* store;
    const uint2* spans;
    const uint2* slots;

    __device__ Sequence operator[](u64 sequence) const {
        uint2 span = spans[sequence], slot = slots[sequence];
        return {span.x, span.y, slot.x == NO_SLOT ? nullptr : store + (u64)slot.x * STATE_WIDTH, store + (u64)slot.y * STATE_WIDTH};
    }
};

// Loops past the grid's second axis.
#define FOR_EACH_SEQUENCE(index, sequences) for (u64 index = blockIdx.y; index < (sequences); index += gridDim.y)
