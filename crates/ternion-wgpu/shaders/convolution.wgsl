// A causal convolution, with a thread for each channel of each tile. Only a sequence's first tile reaches back into
// the state, so it is also the one that replaces it.
# include "spans"
# include "continuing"

// The input `at` tokens after the oldest in the state.
fn input(tile: Tile, at: u32, channel: u32) -> f32 {
    let kept = args.taps - 1u;
    if at >= kept {
        return x[(tile.first - tile.skipped + at - kept) * args.width + channel];
    }
    let source = slots[2u * tile.sequence];
    if source == NO_SLOT {
        return 0.0;
    }
    return store[(source * kept + at) * args.width + channel];
}

fn convolve(tile: Tile, channel: u32) {
    for (var token = 0u; token < tile.count; token++) {
        var sum = {{ "bias[channel]" if bias else "0.0" }};
        for (var tap = 0u; tap < args.taps; tap++) {
            sum += weights[tap * args.width + channel] * input(tile, tile.skipped + token + tap, channel);
        }
        out[(tile.first + token) * args.width + channel] = {{ "silu" if activated }}(sum);
    }
    let kept = args.taps - 1u;
    // Oldest first, so that no row is replaced before it is read.
    for (var at = 0u; at < kept && tile.skipped == 0u; at++) {
        let row = slots[2u * tile.sequence + 1u] * kept + at;
        store[row * args.width + channel] = input(tile, spans[2u * tile.sequence + 1u] + at, channel);
    }
}

fn run() {
    let across = divide_up(args.width, THREADS);
    var tile = tile_of(group / across, args.tile);
    let channel = group % across * THREADS + thread;
    if tile.count == 0u || channel >= args.width || continues(tile.sequence) {
        return;
    }
    loop {
        convolve(tile, channel);
        tile = Tile(tile.sequence + 1u, 0u, tile.first + 1u, 1u);
        if !continues(tile.sequence) {
            break;
        }
    }
}
