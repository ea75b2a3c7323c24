// A product's input row, normalized and narrowed by a whole workgroup. The includer says where it goes, in `put_quad`
// and `put_step`. `narrowing` is one of:
// - "none": floats.
// - "row": 8-bit codes with one scale, as BitNet defines them.
// - "chunk": 8-bit codes with a step for each chunk.
// - "half": floats that a power of two has brought within the range of `f16`.
# include "int8"

fn weighted(quad: vec4f, column: u32) -> vec4f {
    return quad {{ "* norm_quad(0u, column, args.cols)" if norm }};
}

fn inverse_root_of(squares: f32) -> f32 {
    return {{ "inverseSqrt(team_sum(squares, THREADS) / f32(args.cols) + args.eps)" if norm else "1.0" }};
}

// Returns what the row's products must be multiplied by.
fn narrow_row(row: u32) -> f32 {
    let start = row * args.cols;
    var squares = 0.0;
    var gain = 1.0;
    # if narrowing in ["row", "half"]
    var top = 0u;
    for (var column = 4u * thread; column < args.cols; column += 4u * THREADS) {
        let quad = x_quad(start, column, args.cols);
        squares += dot(quad, quad);
        top = max(top, largest_magnitude_bits(weighted(quad, column)));
    }
    let inverse_root = inverse_root_of(squares);
    top = team_max(top, THREADS);
    #   if narrowing == "half"
    let exponent = clamp(top >> 23u, 32u, 254u);
    gain = from_bits((268u - exponent) << 23u);
    let factor = inverse_root * from_bits((exponent - 14u) << 23u);
    #   elif norm
    let normalized_top = from_bits(top) * inverse_root;
    let step = select(max(normalized_top, 1e-5), normalized_top, is_nan(normalized_top)) / 127.0;
    gain = inverse_root / step;
    let factor = step;
    #   else
    gain = int8_gain(top);
    let factor = 1.0 / gain;
    #   endif
    # endif

    for (var first = 0u; first < args.chunks * QUADS; first += THREADS) {
        let at = first + thread;
        let raw = x_quad(start, 4u * at, args.cols);
        let quad = weighted(raw, 4u * at);
        # if narrowing in ["none", "chunk"]
        squares += dot(raw, raw);
        # endif
        # if narrowing == "chunk"
        let top = from_bits(max(team_max(largest_magnitude_bits(quad), QUADS), bitcast<u32>(1e-30f)));
        gain = 127.0 / top;
        if at < args.chunks * QUADS && at % QUADS == 0u {
            put_step(at / QUADS, top / 127.0);
        }
        # endif
        if at < args.chunks * QUADS {
            put_quad(at, {{ "round" if narrowing in ["row", "chunk"] }}(quad * gain));
        }
    }
    return {{ "factor" if narrowing in ["row", "half"] else "inverse_root_of(squares)" }};
}

fn stored(quad: vec4f) -> {{ quad_type }} {
    return {{ "pack4xI8(vec4i(quad))" if quad_type == "u32" else quad_type ~ "(quad)" }};
}

// For `gemv.wgsl`, whose neighbouring threads take neighbouring chunks.
fn transposed(quad: u32) -> u32 {
    return quad % QUADS * args.stride + quad / QUADS;
}
