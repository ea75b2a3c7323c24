// The ops with a thread for each element of `out`.

# if op == "keep_groups"
// A `key_of` for the group of experts that starts at `first`.
fn group_worth(first: u32) -> u32 {
    let lowest = key_of(minus_infinity());
    var best = vec2u(lowest);
    for (var at = first; at < first + args.size; at++) {
        let key = select(key_of(x_at(at)), lowest, is_nan(x_at(at)));
        best = vec2u(max(best.x, key), max(best.y, min(best.x, key)));
    }
    # if sums_best_two
    return select(key_of(value_of(best.x) + value_of(best.y)), lowest, best.y == lowest);
    # else
    return best.x;
    # endif
}
# endif

# if op != "iota"
fn element(at: u32, row: u32, column: u32) -> f32 {
    # if op == "gather"
    return x_at(indices[row] * args.width + column);
    # elif op == "binary"
    let a = x_at(at);
    let b = b_at(row * args.row_stride + column / args.run);
    return {{ formula }};
    # elif op == "slice"
    return x_at(at / args.kept * args.head_dim + args.start + at % args.kept);
    # elif op == "join"
    let head = at / (args.a_dim + args.b_dim);
    let within = at % (args.a_dim + args.b_dim);
    if within < args.a_dim {
        return x_at(head * args.a_dim + within);
    }
    return b_at(head * args.b_dim + within - args.a_dim);
    # elif op == "replace"
    return select(x_at(at), replacements_at(at), flags[row] != 0u);
    # elif op == "pool"
    let start = {{ "spans[2u * row + 1u] - 1u" if pooling == "last" else "skipped[row]" }};
    let end = {{ "start + 1u" if pooling in ["first", "last"] else "spans[2u * row + 1u]" }};
    var pooled = 0.0;
    var total = 0.0;
    for (var index = start; index < end; index++) {
        let term = x_at((spans[2u * row] + index) * args.width + column);
        # if pooling == "max"
        pooled = select(pooled, term, index == start || is_nan(term) || (!is_nan(pooled) && term > pooled));
        total = 1.0;
        # else
        let weight = {{ "f32(index + 1u)" if pooling == "weighted_mean" else "1.0" }};
        pooled += weight * term;
        total += weight;
        # endif
    }
    return pooled / {{ "sqrt(total)" if pooling == "root_mean" else "total" }};
    # elif op == "add_expert_bias"
    return x_at(at) + biases_at(chosen[at / args.part] * args.part + at % args.part);
    # elif op == "keep_groups"
    let own_group = column / args.size;
    let own = group_worth(row * args.width + own_group * args.size);
    var better = 0u;
    for (var other = 0u; other * args.size < args.width; other++) {
        let its = group_worth(row * args.width + other * args.size);
        better += u32(its > own || (its == own && other < own_group));
    }
    return select(minus_infinity(), x_at(at), better < args.kept || is_nan(x_at(at)));
    # elif op == "activate"
    return {{ activation }}(x_at(at)) {{ "* " ~ of_up ~ "(up_at(at))" if up }};
    # elif op == "position_scales"
    #   if is_smooth
    return 1.0 + args.growth * log1p(f32(max(positions[at] + 1u, args.period) - args.period) / f32(args.period));
    #   else
    return 1.0 + args.growth * log(f32(1u + positions[at] / args.period));
    #   endif
    # elif op == "softmax"
    let first = at - at % args.head_dim;
    var top = x_at(first);
    var mass = 0.0;
    for (var other = first; other < first + args.head_dim; other++) {
        top = max(top, x_at(other));
    }
    for (var other = first; other < first + args.head_dim; other++) {
        mass += exp(x_at(other) - top);
    }
    return exp(x_at(at) - top) / mass;
    # elif op == "cast"
    return x_at(at);
    # elif op == "inverse_root"
    return inverseSqrt(x_at(at) + args.eps);
    # elif op == "weighted_sum"
    var sum = 0.0;
    let first_share = row * args.shares_stride + column / args.part_width * args.parts;
    for (var part = 0u; part < args.parts; part++) {
        sum += shares[first_share + part] * x_at(row * args.x_stride + part * args.part_width + column % args.part_width);
    }
    #   if shared_product
    sum += shared_product_at(at) {{ "* sigmoid(shared_gate_at(row))" if shared_gate }};
    #   endif
    return sum {{ "+ residual_at(at)" if residual }};
    # endif
}
# endif

fn run() {
    let at = group * THREADS + thread;
    if at < args.rows * args.width {
        # if op == "iota"
        out[at] = at % args.width;
        # else
        out_set(at, element(at, at / args.width, at % args.width));
        # endif
    }
}
