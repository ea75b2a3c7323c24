// A warp takes a token: it rotates the key, normalizes the latent, and stores them as one head. Defines: ROTATED.

KERNEL(256) latent_append(Batch batch, const float* latent, const float* norm, const float* rotary, const float* rotations, Store store,
                          u32 tokens, float eps) {
    constexpr u32 LATENT = HEAD_DIM - ROTATED;
    wait_for_inputs();
    FOR_EACH_ELEMENT(thread, (u64)tokens * WARP) {
        u64 token = thread / WARP, slot = slot_of(batch.table_of(token), batch.positions[token], 0, 1);
        const Head<false, ROTATED> key(rotary + token * ROTATED, nullptr, 0.0f, rotations + token * ROTATED);
        float elements[GROUPS], gains[GROUPS], squares = 0.0f;
        UNROLL for (u32 i = 0; i < GROUPS; i++) {
            u32 at = i * WARP + threadIdx.x % WARP;
            bool is_latent = at >= ROTATED && at < HEAD_DIM;
            elements[i] = is_latent ? latent[token * LATENT + at - ROTATED] : at < ROTATED ? key[at] : 0.0f;
            gains[i] = is_latent ? norm[at - ROTATED] : 0.0f;
            squares += is_latent ? elements[i] * elements[i] : 0.0f;
        }
        float inverse_root = rsqrtf(warp_reduce(squares, Sum()) / LATENT + eps);
        UNROLL for (u32 i = 0; i < GROUPS; i++) {
            u32 at = i * WARP + threadIdx.x % WARP;
            store.write(slot, at, Encoded(at < ROTATED ? elements[i] : elements[i] * inverse_root * gains[i]));
        }
    }
}
