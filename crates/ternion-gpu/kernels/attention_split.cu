// Decode attention. A block takes GROUP query heads that share a key head, for one token, over one split of its
// context. The splits are merged in their order, so the result does not depend on timing: through each other's shared
// memory if they are one CLUSTER, and otherwise by the block that finishes last.

constexpr u32 HEAD_QUADS = div_ceil(HEAD_DIM, 4);

// One quad of a softmax.
struct Merged {
    float largest, total;
    Quad sums;

    __device__ void store(Partial& part, u32 quad) const {
        part.sums[quad] = sums;
        if (quad == 0) part.largest = largest, part.total = total;
    }

    // `out` has all of the token's heads.
    __device__ void finish(OUTPUT* out, const float* sinks, u32 head, u32 quad) const {
        float whole = with_sink(total, largest, sinks, head);
        UNROLL for (u32 i = 0; i < 4; i++) if (4 * quad + i < HEAD_DIM) out[head * HEAD_DIM + 4 * quad + i] = round_to<OUTPUT>(sums.at[i] / whole);
    }
};

// Over `count` parts. Up to MOST are loaded before any is used.
template <u32 MOST, class Parts> DEVICE Merged merge(Parts parts, u32 count, u32 quad) {
    Merged merged = {NO_SCORE};
    for (u32 first = 0; first < count; first += MOST) {
        Merged loaded[MOST];
        float raised = merged.largest;
        UNROLL for (u32 i = 0; i < MOST; i++) {
            const Partial& part = *parts(least_of(first + i, count - 1));
            loaded[i] = first + i < count ? Merged{part.largest, part.total, part.sums[quad]} : Merged{NO_SCORE};
        }
        UNROLL for (u32 i = 0; i < MOST; i++) raised = fmaxf(raised, loaded[i].largest);
        Merged sum = {raised};
        auto add = [&](const Merged& part) {
            float fade = exp2f(part.largest - raised);
            sum.total += part.total * fade;
            UNROLL for (u32 j = 0; j < 4; j++) sum.sums.at[j] += part.sums.at[j] * fade;
        };
        add(merged);
        UNROLL for (u32 i = 0; i < MOST; i++) add(loaded[i]);
        merged = sum;
    }
    return merged;
}

// Left to itself, the compiler takes too many registers for RESIDENT blocks to share a multiprocessor.
#if RESIDENT > 1
#define BOUNDS THREADS, RESIDENT
#else
#define BOUNDS THREADS
#endif

template <class Visit> DEVICE void for_each_quad(Visit visit) {
    for (u32 index = threadIdx.x; index < GROUP * HEAD_QUADS; index += THREADS) visit(index / HEAD_QUADS, index % HEAD_QUADS);
}

// Once the next kernel fetches its weights, a trip to memory takes longer than all of a short context's arithmetic.
DEVICE void prefetch_passes(const Context& context, u32 first) {
    constexpr u32 LINE = 128 / sizeof(ELEMENT), LINES = div_ceil(HEAD_DIM, LINE);
    for (u32 at = first * LINES + threadIdx.x; at < context.end * LINES; at += THREADS) {
        u64 element = context.slot(at / LINES) * HEAD_DIM + at % LINES * LINE;
        UNROLL for (const Store& store : context.stores) prefetch(store.elements + element);
    }
}

// The tokens before this one in the step that have its blocks: those of its span, or of its draft.
DEVICE u32 earlier_in_step(const Batch& batch, u32 token) {
    u32 first = token;
    while (first > 0 && batch.table_starts[first - 1] == batch.table_starts[token]) first--;
    return token - first;
}

KERNEL(BOUNDS) attention_split(Batch batch, NewKv incoming, const float* q, Store keys, Store values, const float* sinks, OUTPUT* out,
                               Partial* partials, u32* arrivals, u32 heads, u32 kv_heads, float scale) {
    __shared__ Staged<Query> staged;
#if SLICES > 1
    // Of the widest heads, these exceed what static shared memory may hold.
    extern __shared__ Partial of_warp[][GROUP];
#else
    __shared__ Partial of_warp[WARPS][GROUP];
#endif
    // With the append to do, all that is read before the wait was written before this step began.
    if (!INCOMING) wait_for_inputs();
    const Split split = locate_split(batch, heads / GROUP);
    if (split.count == 0) return;
    u64 token = split.token;
    u32 first_head = split.group * GROUP, kv_head = first_head / (heads / kv_heads);
    const Extent extent(batch, token);
    u32 length = extent.end, split_length = div_ceil(div_ceil(length - extent.first, split.count), PASS) * PASS;
    u32 splits = div_ceil(length - extent.first, split_length), start = extent.first + split.index * split_length;
    if (start >= length) return;
    Context context = {batch.table_of(token), {keys, values}, kv_head, kv_heads, extent.oldest, length - INCOMING, least_of(length, start + split_length),
                       batch.selected_by(token), batch.biases_of(token, first_head), batch.positions[token]};
    Walker walker;
    walker.load(context, start);
    u64 newest_slot = slot_of(context.table, length - 1, kv_head, kv_heads);
    if (NORMED && 32 * threadIdx.x < HEAD_DIM) prefetch(incoming.q_norm + 32 * threadIdx.x), prefetch(incoming.k_norm + 32 * threadIdx.x);
    if (INCOMING && CLUSTER > 1) prefetch_passes(context, start + PASS);
    u32 earlier = INCOMING && !ALONE ? earlier_in_step(batch, token) : 0;
    if (INCOMING) wait_for_inputs();

    // No block waits for another, so each appends for itself what it needs of the step's earlier tokens. All write the same.
    _Pragma("unroll 1") for (u32 job = threadIdx.x / WARP; job < 2 * earlier; job += WARPS) {
        u32 back = job / 2 + 1, position = length - 1 - back;
        if (position < start || position >= context.end) continue;
        float elements[GROUPS];
        if (job % 2 == 0) load_head(elements, key_head(incoming, token - back, kv_head, kv_heads));
        else load_head(elements, value_head(incoming, token - back, kv_head, kv_heads));
        Store store = {job % 2 == 0 ? keys.elements : values.elements, job % 2 == 0 ? keys.scales : values.scales};
        UNROLL for (u32 i = 0; i < GROUPS; i++) store.write(context.slot(position), i * WARP + threadIdx.x % WARP, Encoded(elements[i]));
    }

    // A warp takes queries and the key in turns, and the last one the value. All are loaded before any is stored.
    constexpr u32 TURNS = div_ceil(GROUP + INCOMING, WARPS);
    const u32 warp = threadIdx.x / WARP;
    float turned[TURNS][SPAN / WARP], value[SPAN / WARP];
    if (INCOMING) load_head(value, value_head(incoming, token, kv_head, kv_heads));
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
        u32 job = turn * WARPS + warp;
        load_head(turned[turn], query_or_key(incoming, q, token, INCOMING && job >= GROUP, first_head + least_of(job, GROUP - 1), heads, kv_head, kv_heads));
    }
    auto append = [&](u32 which, Store store, const float (&elements)[SPAN / WARP]) {
        if (!INCOMING || context.end < length) return;
        UNROLL for (u32 i = 0; i < SPAN / WARP; i++) {
            Encoded encoded(elements[i]);
            staged.newest_store(which).write(0, i * WARP + threadIdx.x % WARP, encoded);
            if (first_head % (heads / kv_heads) == 0) store.write(newest_slot, i * WARP + threadIdx.x % WARP, encoded);
        }
    };
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
        if (u32 job = turn * WARPS + warp; job < GROUP) UNROLL for (u32 i = 0; i < SPAN / WARP; i++) {
            float scaled = turned[turn][i] * (scale * LOG2_E);
            ((Query*)staged.queries[job])[i * WARP + threadIdx.x % WARP] = round_to<Query>(same_type<Query, f16> ? clamp_to_f16(scaled) : scaled);
        }
    }
    if (warp == GROUP % WARPS) append(0, keys, turned[TURNS - 1]);
    if (warp == WARPS - 1) append(1, values, value);
    __syncthreads();
    if (earlier > 0) walker.load(context, start);
    walker.walk(context, start, staged);
    walker.finish(of_warp[warp / SLICES]);
    __syncthreads();

    OUTPUT* results = out + token * heads * HEAD_DIM;
    auto over_warps = [&](u32 head, u32 quad) { return merge<WALKERS>([&](u32 walker) { return &of_warp[walker][head]; }, WALKERS, quad); };
#if CLUSTER > 1
    __shared__ Partial of_block[GROUP];
#else
    Partial* of_splits = partials + split.first_part * GROUP;
    Partial* of_block = of_splits + split.index * GROUP;
#endif
    for_each_quad([&](u32 head, u32 quad) {
        Merged merged = over_warps(head, quad);
        if (splits == 1) merged.finish(results, sinks, first_head + head, quad);
        else merged.store(of_block[head], quad);
    });
    if (splits == 1) return;

#if CLUSTER > 1
    sync_cluster();  // Every block's part is written.
    if (blockIdx.y == 0) for_each_quad([&](u32 head, u32 quad) {
        auto of_member = [&](u32 member) { return (const Partial*)__cluster_map_shared_rank(&of_block[head], member); };
        merge<CLUSTER>(of_member, splits, quad).finish(results, sinks, first_head + head, quad);
    });
    leave_cluster(blockIdx.y == 0);
#else
    if (!arrives_last(arrivals + split.first_part, splits)) return;
    for_each_quad([&](u32 head, u32 quad) {
        merge<12>([&](u32 other) { return of_splits + other * GROUP + head; }, splits, quad).finish(results, sinks, first_head + head, quad);
    });
#endif
}
