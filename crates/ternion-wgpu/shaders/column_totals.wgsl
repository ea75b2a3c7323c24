// Adds up what `column_parts.wgsl` left, with a team for each column.

fn run() {
    let column = group * (THREADS / LANES) + thread / LANES;
    var sums = vec2f();
    for (var band = thread % LANES; band < args.bands && column < args.width; band += LANES) {
        sums += parts[band * args.width + column];
    }
    let totals = team_sums(vec4f(sums, 0.0, 0.0), LANES);
    if thread % LANES == 0u && column < args.width {
        # if first_sum
        first_sum_set(column, totals.x);
        # endif
        # if second_sum
        second_sum_set(column, totals.y);
        # endif
    }
}
