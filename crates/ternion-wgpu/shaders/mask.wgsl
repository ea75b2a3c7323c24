// Sets the logits that a row's mask forbids to minus infinity.

fn run() {
    let at = group * THREADS + thread;
    if at < args.rows * args.width {
        let choice = choices[at / args.width];
        let token = at % args.width;
        if choice != NO_MASK && extractBits(masks[choice * args.words + token / 32u], token % 32u, 1u) == 0u {
            logits[at] = minus_infinity();
        }
    }
}
