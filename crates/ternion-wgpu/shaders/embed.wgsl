// The rows of one piece of the table, with a thread for each quad. The first piece also answers for ids past them all.
# include "weights"

fn run() {
    let at = group * THREADS + thread;
    if at >= args.rows * args.width {
        return;
    }
    let row = at / args.width;
    let quad = at % args.width;
    var token = tokens[row];
    if token >= FROM_SAMPLED {
        token = sampled[token - FROM_SAMPLED];
    }
    var values = vec4f();
    if token - args.first < args.count {
        values = weight_quad(table_piece_chunk(token - args.first, quad / QUADS), quad % QUADS) * args.multiplier;
    } else if token < args.vocabulary || args.first > 0u {
        return;
    }
    for (var column = 4u * quad; column < min(4u * quad + 4u, args.cols); column++) {
        out_set(row * args.cols + column, values[column % 4u]);
    }
}
