// Where a column of a product's input lies in `x`: the start of its row there, and its column in that row. If "summed", the input
// is the rows of all of a token's experts side by side, each padded to whole chunks.
fn place_in_x(row: u32, column: u32) -> vec2u {
    # if route == "summed"
    let padded = 4u * QUADS * args.expert_chunks;
    let choice = min(column / padded, args.choices - 1u);
    return vec2u((row * args.choices + choice) * args.cols, column - choice * padded);
    # else
    return vec2u(row * args.cols, column);
    # endif
}
