// The ops with a thread for each element of `out`.

fn element(at: u32, row: u32, column: u32) -> f32 {
    # if op == "gather"
    return x_at(indices[row] * args.width + column);
    # elif op == "binary"
    return x_at(at) {{ operator }} b_at(row * args.row_stride + column * args.column_stride);
    # elif op == "activate"
    return {{ activation }}(x_at(at)) {{ "* up_at(at)" if up }};
    # elif op == "cast"
    return x_at(at);
    # elif op == "inverse_root"
    return inverseSqrt(x_at(at) + args.eps);
    # elif op == "weighted_sum"
    var sum = 0.0;
    for (var part = row * args.parts; part < (row + 1u) * args.parts; part++) {
        sum += shares[part] * x_at(part * args.width + column);
    }
    #   if shared_product
    sum += shared_product_at(at) {{ "* sigmoid(shared_gate_at(row))" if shared_gate }};
    #   endif
    return sum {{ "+ residual_at(at)" if residual }};
    # endif
}

fn run() {
    let at = group * THREADS + thread;
    if at < args.rows * args.width {
        out_set(at, element(at, at / args.width, at % args.width));
    }
}
