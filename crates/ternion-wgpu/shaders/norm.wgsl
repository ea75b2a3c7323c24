// The ops that reduce each row, or each of its `parts`, with a team of `args.lanes`: norms, means, and the sums that a
// norm's gradient needs.

fn input(at: u32) -> f32 {
    return x_at(at) {{ "+ added_at(at)" if added }};
}

fn gain(column: u32) -> f32 {
    return {{ "weight_at(column)" if weight else "1.0" }};
}

fn run() {
    let lanes = args.lanes;
    let lane = thread % lanes;
    let part = group * (THREADS / lanes) + thread / lanes;
    // A team with no part still joins in the reductions.
    let width = select(0u, args.width, part < args.rows * args.parts);
    let start = part * width;
    let count = f32(args.width);

    var mean = 0.0;
    # if centred
    for (var column = lane; column < width; column += lanes) {
        mean += input(start + column);
    }
    mean = team_sum(mean, lanes) / count;
    # endif

    # if op == "mean"
    if lane == 0u && width > 0u {
        out_set(part, mean);
    }
    # else
    var sums = vec4f();
    for (var column = lane; column < width; column += lanes) {
        let value = input(start + column) - mean;
        sums.x += value * value;
        # if op == "moments"
        let pull = gain(column) * grad_at(start + column);
        sums += vec4f(0.0, pull, pull * value, 0.0);
        # endif
    }
    let inverse_root = inverseSqrt(team_sum(sums.x, lanes) / count + args.eps);
    #   if op == "moments"
    let means = team_sums(sums, lanes) / count;
    if lane == 0u && width > 0u {
        moments[part] = vec4f(mean, inverse_root, {{ "means.y" if centred else "0.0" }}, means.z * inverse_root);
    }
    #   else
    for (var column = lane; column < width; column += lanes) {
        let value = input(start + column);
        # if added
        sum_set(start + column, value);
        # endif
        let normed = (value - mean) * inverse_root * gain(column);
        # if op == "rms_norm_add"
        out_set(start + column, (residual_at(start + column) + normed) {{ "* scale_at(0u)" if scale }});
        # else
        out_set(start + column, normed {{ "+ bias_at(column)" if bias }});
        # endif
    }
    #   endif
    # endif
}
