// Sums down the columns, in `args.bands` parts that grow from slice to slice. With the `moments` of `norm.wgsl` it is
// a norm's gradient: it writes `dx`, and the second sum is the weight's.

fn run() {
    let at = group * THREADS + thread;
    if at >= args.bands * args.width {
        return;
    }
    let column = at % args.width;
    var sums = vec2f();
    for (var row = at / args.width; row < args.rows; row += args.bands) {
        let element = row * args.width + column;
        let pull = grad_at(element);
        sums.x += pull;
        # if x
        let of_row = moments[row];
        let normalized = (x_at(element) - of_row.x) * of_row.y;
        sums.y += pull * normalized;
        dx_set(element, (pull {{ "* weight_at(column)" if weight }} - of_row.z - normalized * of_row.w) * of_row.y);
        # endif
    }
    if args.is_first == 0u {
        sums += parts[at];
    }
    parts[at] = sums;
}
