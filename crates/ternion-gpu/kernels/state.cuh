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

    // Whether it goes on from the state that the sequence before it leaves in this step.
    __device__ bool continues(u64 sequence) const { return sequence > 0 && slots[sequence].x == slots[sequence - 1].y; }

    // The first after `lead` that does not.
    __device__ u64 end_of_run(u64 lead, u32 sequences) const {
        u64 end = lead + 1;
        while (end < sequences && continues(end)) end++;
        return end;
    }
};

// Loops past the grid's second axis.
#define FOR_EACH_SEQUENCE(index, sequences) for (u64 index = blockIdx.y; index < (sequences); index += gridDim.y)
// Likewise, over those that continue no other.
#define FOR_EACH_LEAD(lead, state, sequences) FOR_EACH_SEQUENCE(lead, sequences) if (!(state).continues(lead))
