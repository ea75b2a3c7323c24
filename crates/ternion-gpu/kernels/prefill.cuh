// How the tiled attention kernels share out a step. A block takes one head of up to TILE_TOKENS tokens of one sequence.

struct PrefillTile {
    u32 head, kv_head;
    // A block with no tokens has nothing to do, and its other fields mean nothing.
    u32 first_token, tokens;
    u32 first_position;
    const u32* table;
    // One more than the last position that any of its tokens attends to.
    u32 length;
};

// Sequence s owns the tiles from first_token / TILE_TOKENS + s on, which is enough for it and needs no prefix sum.
// Later tiles see more keys, so they start first. The first `singles` sequences have a token each, and are left out.
DEVICE PrefillTile locate_prefill(const Batch& batch, u32 index, u32 count, u32 singles, u32 sequences, u32 heads, u32 kv_heads) {
    u32 tile = singles / TILE_TOKENS + singles + (count - 1 - index) / heads;
    u32 head = index % heads, sequence = singles;
    for (u32 beyond = sequences; beyond - sequence > 1;) {
        u32 middle = (sequence + beyond) / 2;
        bool reached = batch.spans[middle].x / TILE_TOKENS + middle <= tile;
        sequence = reached ? middle : sequence;
        beyond = reached ? beyond : middle;
    }
    uint2 span = batch.spans[sequence];
    u32 skipped = (tile - span.x / TILE_TOKENS - sequence) * TILE_TOKENS, first_token = span.x + skipped;
    if (skipped >= span.y) return {};
    u32 tokens = least_of(TILE_TOKENS, span.y - skipped), first_position = batch.positions[first_token];
    u32 length = TWO_WAY ? batch.newest_seen(first_token + tokens - 1) + 1 : first_position + tokens;
    return {head, head / (heads / kv_heads), first_token, tokens, first_position, batch.table_of(first_token), length};
}

// The last position that a token of the tile attends to. It may be past the tile's last token, whose results are unused.
DEVICE u32 newest_seen(const Batch& batch, const PrefillTile& tile, u32 token) {
    return TWO_WAY ? batch.newest_seen(tile.first_token + least_of(token, tile.tokens - 1)) : least_of(tile.first_position + token, tile.length - 1);
}
