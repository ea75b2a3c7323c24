// Which tiles a block of a product takes. Blocks stay until all tiles are done, in workers of CLUSTER that take the same
// tokens and neighbouring rows. Defines: CLUSTER; BAND, the tiles of tokens that go over the weights together.
//
// Workers take whole tiles in turn. The tiles that would be left for a last, short round are shared out by steps among
// the first `sharers`, which do those first. Experts' tiles are never shared, since a token's place in them is chance.

// Some steps of one tile.
struct Work {
    TokenTile tokens;
    u32 row_tile, first_step, end_step;
    // Its index among the shared tiles, if it lacks some steps.
    u32 shared_tile;

    __device__ bool exists() const { return tokens.count > 0; }
    __device__ bool is_whole() const { return ROUTING == Grouped || end_step - first_step == STEPS; }
};

struct Schedule {
    const Routes& routes;
    // `down` counts a worker's rows at a time.
    u32 tokens, across, down, sharers, whole_tiles, shared_steps;
    // The worker's shared steps that are left, and its next whole tile.
    u32 step, end, tile = worker();

    static __device__ u32 worker() { return blockIdx.x / CLUSTER; }
    static __device__ u32 workers() { return gridDim.x / CLUSTER; }

    __device__ Schedule(const Routes& routes, u32 tokens, u32 row_tiles, u32 shared_by)
        : routes(routes), tokens(tokens), across(token_tiles<TILE_TOKENS>(tokens)), down(div_ceil(row_tiles, CLUSTER)), sharers(ROUTING == Grouped ? 0 : shared_by) {
        u32 shared_tiles = sharers > 0 ? across * down % workers() : 0;
        whole_tiles = across * down - shared_tiles, shared_steps = shared_tiles * STEPS;
        step = end = 0;
        if (worker() < sharers) step = worker() * shared_steps / sharers, end = (worker() + 1) * shared_steps / sharers;
    }

    // The worker that takes one of the shared steps.
    __device__ u32 sharer_of(u32 shared_step) const { return ((shared_step + 1) * sharers - 1) / shared_steps; }

    // Unless the product is unrouted, this comes after `wait_for_inputs`. Spare tiles come last, so the first ends it.
    __device__ Work next() {
        Work work = {{}, 0, 0, STEPS};
        u32 index = tile;
        if (step < end) {
            work.shared_tile = step / STEPS, work.first_step = step % STEPS, work.end_step = least_of(STEPS, work.first_step + end - step);
            index = whole_tiles + work.shared_tile;
            step += work.end_step - work.first_step;
        } else if (tile < whole_tiles) {
            tile += workers();
        } else {
            return {};
        }
        // Tiles that run together then share both their weights and their tokens in L2.
        constexpr u32 WIDEST = ROUTING == Grouped ? 1 : BAND;
        u32 first = index / (WIDEST * down) * WIDEST, within = index - first * down, width = WIDEST == 1 ? 1 : least_of(WIDEST, across - first);
        work.row_tile = within / width * CLUSTER + blockIdx.x % CLUSTER;
        work.tokens = locate_tokens<TILE_TOKENS>(routes, first + within % width, tokens);
        return work;
    }
};
