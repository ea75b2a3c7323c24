// Adds noise to the rows that are not greedy.
# include "draw"

fn run() {
    let at = group * THREADS + thread;
    if at < args.rows * args.width {
        let row = at / args.width;
        out[at] = select(x[at] + gumbel(seeds_of(row), at % args.width), x[at], is_greedy(row));
    }
}
