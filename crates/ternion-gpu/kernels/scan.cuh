// What the scans share. Each row of a head's state belongs to one element of the values, and needs no other row.
// Defines: DELTA (the gated delta rule, or else Mamba2's), HEADS, KEY_HEADS, ALTERNATING, KEY_DIM, VALUE_DIM,
// KEY_EPS, and the columns QUERIES_AT, KEYS_AT and VALUES_AT.

constexpr u32 INPUT_WIDTH = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM;

DEVICE u32 key_head(u32 head) { return ALTERNATING ? head % KEY_HEADS : head / (HEADS / KEY_HEADS); }

// What the state is multiplied by, and what the update is.
struct alignas(8) Gates { float decay, strength; };

// What they are made of, as it is loaded.
struct RawGates { float step, bias, rate, beta; };

struct Scan {
    State state;
    const float* x;
    const float* steps;
    const float* step_bias;
    const float* rates;
    // Each token's beta, or each head's skip.
    const float* of_rule;
    float* out;
    float least_step;
    float most_step;

    __device__ const float* query(u64 token, u32 head) const { return x + token * INPUT_WIDTH + QUERIES_AT + key_head(head) * KEY_DIM; }
    __device__ const float* key(u64 token, u32 head) const { return x + token * INPUT_WIDTH + KEYS_AT + key_head(head) * KEY_DIM; }
    __device__ float value(u64 token, u32 head, u32 row) const { return x[token * INPUT_WIDTH + VALUES_AT + head * VALUE_DIM + row]; }
    __device__ float& output(u64 token, u32 head, u32 row) const { return out[(token * HEADS + head) * VALUE_DIM + row]; }
    __device__ float skip(u32 head) const { return DELTA ? 0.0f : of_rule[head]; }

    __device__ RawGates raw_gates(u64 token, u32 head) const {
        return {steps[token * HEADS + head], step_bias[head], rates[head], DELTA ? of_rule[token * HEADS + head] : 0.0f};
    }

    __device__ Gates gates(u64 token, u32 head) const { return gates(raw_gates(token, head)); }

    __device__ Gates gates(RawGates from) const {
        float raw = from.step + from.bias;
        float step = fmaxf(raw, 0.0f) + log1pf(expf(-fabsf(raw)));
        // Comparisons keep a NaN, as fminf and fmaxf would not.
        if (!DELTA) step = step < least_step ? least_step : step > most_step ? most_step : step;
        return {expf(step * from.rate), DELTA ? activate<Sigmoid>(from.beta) : step};
    }
};

DEVICE float key_factor(float squares) { return rsqrtf(squares + KEY_EPS); }
DEVICE float query_factor(float squares) { return rsqrtf((squares + KEY_EPS) * KEY_DIM); }
