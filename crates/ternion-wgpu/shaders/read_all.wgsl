// Reads a whole buffer, to measure the memory's speed.

fn run() {
    var seen = vec4u();
    for (var turn = 0u; turn < TURNS; turn++) {
        seen ^= vectors[min((group * TURNS + turn) * THREADS + thread, args.count - 1u)];
    }
    // A write that might happen keeps the reads from being dropped.
    if all(seen == vec4u(1u, 2u, 3u, 4u)) {
        vectors[0] = seen;
    }
}
