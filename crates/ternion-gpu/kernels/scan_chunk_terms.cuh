// The terms of `scan_chunks.cuh`. A block takes one chunk of one key head, and each warp then one head that shares it.

constexpr u32 TERM_WARPS = 4, GROUP = HEADS / KEY_HEADS, GROUP_BLOCKS = div_ceil(GROUP, TERM_WARPS);

// Of keys, and then of queries.
struct Products {
    float lengths[2][CHUNK];
    // With each key. The spare columns spread the rows over the banks.
    alignas(16) float with_keys[2][CHUNK][CHUNK + 4];
};

// Brings the chunk's keys and queries to length one, in shared memory and, if they are `wanted` there, in `terms`.
// Eight lanes take a vector. Those past the end are zero.
DEVICE void normalize_vectors(const Scan& scan, u32 head, u64 first, u32 count, const AlignedShared& shared, Products& products, Terms* terms, bool wanted) {
    constexpr u32 AT_ONCE = TERM_WARPS * WARP / 8, TURNS = 2 * CHUNK / AT_ONCE, PANELS = PADDED_DIM / 64;
    u32 team = threadIdx.x / 8, lane = threadIdx.x % 8;
    Pack<float, 8> numbers[TURNS][PANELS];
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
        u32 token = (turn * AT_ONCE + team) % CHUNK;
        const float* vector = turn < TURNS / 2 ? scan.key(first + token, head) : scan.query(first + token, head);
        UNROLL for (u32 i = 0; i < PANELS; i++) numbers[turn][i] = load_pack<8, KEY_DIM>(vector, token < count ? 64 * i + 8 * lane : KEY_DIM);
    }
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
        u32 token = (turn * AT_ONCE + team) % CHUNK, is_query = turn >= TURNS / 2;
        float squares = 0.0f;
        UNROLL for (u32 i = 0; i < 8 * PANELS; i++) squares += numbers[turn][i / 8].at[i % 8] * numbers[turn][i / 8].at[i % 8];
        // Mamba2 normalizes nothing, so its lengths are put back.
        float factor = rsqrtf(warp_reduce<8>(squares, Sum()) + (DELTA ? KEY_EPS : 1e-30f));
        if (!DELTA && lane == 0) products.lengths[is_query][token] = 1.0f / factor;
        UNROLL for (u32 i = 0; i < PANELS; i++) {
            Pack<u32, 4> parts[2];
            UNROLL for (u32 j = 0; j < 4; j++) {
                Halves pair = halves_of(numbers[turn][i].at[2 * j] * (factor * LIFT), numbers[turn][i].at[2 * j + 1] * (factor * LIFT));
                parts[0].at[j] = pair.high, parts[1].at[j] = pair.low;
            }
            UNROLL for (u32 part = 0; part < 2; part++) {
                u32 chunk = part * Vectors::LOW + 8 * i + lane;
                *(Pack<u32, 4>*)(shared.pointer + Vectors{{is_query * Vectors::BYTES}}.at(token, chunk)) = parts[part];
                if (wanted && token < count) ((Pack<u32, 4>*)&(is_query ? terms[token].queries : terms[token].keys)[key_head(head)])[chunk] = parts[part];
            }
        }
    }
}

// A warp takes 16 keys or queries.
DEVICE void multiply_vectors(const AlignedShared& shared, Products& products) {
    u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, is_query = warp / 2;
    if (!DELTA && !is_query) return;
    Vectors keys = {{shared.start}}, own = {{shared.start + is_query * Vectors::BYTES}};
    Tile sums[CHUNK / 8] = {};
    UNROLL for (u32 step = 0; step < PADDED_DIM / 16; step++) {
        Left left = own.left(warp % 2, step);
        UNROLL for (u32 tile = 0; tile < CHUNK / 8; tile++) add_product(sums[tile], left, keys.transposed(tile, step));
    }
    UNROLL for (u32 i = 0; i < CHUNK / 2; i++) {
        products.with_keys[is_query][warp % 2 * 16 + i / 2 % 2 * 8 + lane / 4][i / 4 * 8 + lane % 4 * 2 + i % 2] = sums[i / 4][i % 4] / (LIFT * LIFT);
    }
}

// Over the first `count` elements.
DEVICE float leading_dot(const float* row, const float (&column)[CHUNK], u32 count) {
    float sums[2] = {};
    UNROLL for (u32 first = 0; first < CHUNK; first += 4) {
        if (first >= count) break;
        Pack<float, 4> quad = *(const Pack<float, 4>*)(row + first);
        UNROLL for (u32 i = 0; i < 4; i++) if (first + i < count) sums[i % 2] += quad.at[i] * column[first + i];
    }
    return sums[0] + sums[1];
}

DEVICE void store_halves(HalvedRow<CHUNK>& row, u32 column, float number) {
    f16 high = round_to_f16(number * LIFT);
    row.high[column] = high, row.low[column] = round_to_f16(number * LIFT - to_float(high));
}

// Lane j follows token j's r through the chunk, which gives column j of mix and carry. Decays are multiplied out, since
// a difference of their logarithms would cancel.
DEVICE void solve(const Products& products, const Gates (&gates)[CHUNK], u32 head, u32 count, Terms* terms) {
    u32 lane = threadIdx.x % WARP;
    // `shares` is how much of that r each token writes, before any decay.
    float shares[CHUNK], until = 1.0f, since = 1.0f;
    UNROLL for (u32 i = 0; i < CHUNK; i++) {
        until *= i > lane ? 1.0f : gates[i].decay, since *= i > lane ? gates[i].decay : 1.0f;
        if constexpr (DELTA) shares[i] = (i == lane) - gates[i].strength * leading_dot(products.with_keys[0][i], shares, i);
        float read = DELTA ? leading_dot(products.with_keys[1][i], shares, i + 1) : i < lane ? 0.0f : products.with_keys[1][i][lane];
        if (i < count) store_halves(terms[i].mix[head], lane, since * read);
    }
    if constexpr (DELTA) UNROLL for (u32 i = 0; i < CHUNK; i++) if (i < count) store_halves(terms[i].carry[head], lane, since * shares[i]);
    float strength = gates[lane].strength;
    if (lane >= count) return;
    if constexpr (DELTA) terms[lane].scalars[head] = {strength, {strength * until}, rsqrtf(KEY_DIM), until};
    else terms[lane].scalars[head] = {strength * products.lengths[0][lane], {since}, products.lengths[1][lane], until};
}

// The grid's first axis is the heads, and then the chunks. It leaves out the first `singles` sequences.
KERNEL(TERM_WARPS * WARP) scan_chunk_terms(Scan scan, Terms* all_terms, u32 singles, u32 sequences) {
    constexpr u32 CHUNK_BLOCKS = KEY_HEADS * GROUP_BLOCKS;
    __shared__ Products products;
    __shared__ Gates gates[TERM_WARPS][CHUNK];
    AlignedShared shared;
    u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, shared_head = blockIdx.x % KEY_HEADS;
    u32 first_member = blockIdx.x / KEY_HEADS % GROUP_BLOCKS * TERM_WARPS, member = least_of(first_member + warp, GROUP - 1);
    u32 head = ALTERNATING ? member * KEY_HEADS + shared_head : shared_head * GROUP + member;
    wait_for_inputs();
    FOR_EACH_SEQUENCE(index, sequences - singles) {
        Sequence sequence = scan.state[singles + index];
        for (u32 at = blockIdx.x / CHUNK_BLOCKS * CHUNK; at < sequence.tokens; at += gridDim.x / CHUNK_BLOCKS * CHUNK) {
            u32 first = sequence.first_token + at, count = least_of(CHUNK, sequence.tokens - at);
            Gates own = scan.gates(first + least_of(lane, count - 1), head);
            normalize_vectors(scan, head, first, count, shared, products, all_terms + first, first_member == 0);
            gates[warp][lane] = lane < count ? own : Gates{1.0f, 0.0f};
            __syncthreads();  // The vectors have been written.
            multiply_vectors(shared, products);
            __syncthreads();  // Their products have been written.
            if (first_member + warp < GROUP) solve(products, gates[warp], head, count, all_terms + first);
            __syncthreads();  // The products and lengths have been read.
        }
    }
}
