// Cuts each sequence's tokens into tiles, with no table: a sequence's tiles are numbered from its first token over the
// tile's size, plus its index. That leaves some numbers unused, and needs `tokens / size + sequences` in all.

struct Tile {
    sequence: u32,
    // Tokens of the sequence before this tile.
    skipped: u32,
    first: u32,
    // Zero if the number is unused.
    count: u32,
}

fn tile_of(number: u32, size: u32) -> Tile {
    var sequence = 0u;
    var beyond = args.sequences;
    while beyond - sequence > 1u {
        let middle = (sequence + beyond) / 2u;
        if spans[2u * middle] / size + middle <= number {
            sequence = middle;
        } else {
            beyond = middle;
        }
    }
    let first = spans[2u * sequence];
    let count = spans[2u * sequence + 1u];
    let skipped = (number - first / size - sequence) * size;
    return Tile(sequence, skipped, first + skipped, min(count - min(skipped, count), size));
}
