// Sorts the pairs of a token and a choice into tiles of one expert, in one workgroup. A tile is `TOKENS` pairs and then
// its expert, with `NONE` where there is none. The order within an expert varies, and no result depends on it.

var<workgroup> counts: array<atomic<u32>, MAX_EXPERTS>;
var<workgroup> first_tiles: array<u32, MAX_EXPERTS>;

fn run() {
    let pairs = args.rows * args.choices;
    for (var expert = thread; expert < args.experts; expert += THREADS) {
        atomicStore(&counts[expert], 0u);
    }
    for (var at = thread; at < args.tiles * (TOKENS + 1u); at += THREADS) {
        tiles[at] = NONE;
    }
    storageBarrier();
    workgroupBarrier();
    for (var pair = thread; pair < pairs; pair += THREADS) {
        atomicAdd(&counts[chosen[pair]], 1u);
    }
    workgroupBarrier();
    if thread == 0u {
        var first = 0u;
        for (var expert = 0u; expert < args.experts; expert++) {
            first_tiles[expert] = first;
            first += divide_up(atomicExchange(&counts[expert], 0u), TOKENS);
        }
    }
    workgroupBarrier();
    for (var pair = thread; pair < pairs; pair += THREADS) {
        let expert = chosen[pair];
        let place = atomicAdd(&counts[expert], 1u);
        let start = (first_tiles[expert] + place / TOKENS) * (TOKENS + 1u);
        tiles[start + place % TOKENS] = pair;
        if place % TOKENS == 0u {
            tiles[start + TOKENS] = expert;
        }
    }
}
