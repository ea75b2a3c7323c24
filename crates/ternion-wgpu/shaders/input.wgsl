// A product's input row, normalized and narrowed by a whole workgroup. The includer says where it goes, in `put_quad`.
// `narrowing` is one of:
// - "none": floats.
// - "row": 8-bit codes with one scale, as BitNet defines them.
// - "half": floats that a power of two has brought within the range of `f16`.
// - "chunk": see `chunk_input.wgsl`, which stands in for this file.
# include "input_place"
# include "int8"

fn inverse_root_of(squares: f32) -> f32 {
    return {{ "inverseSqrt(team_sum(squares, THREADS) / f32(args.cols) + args.eps)" if norm else "1.0" }};
}

// A thread's next `BATCH` quads, `THREADS` apart, as they are and weighted. Their loads overlap.
struct Batch {
    raw: array<vec4f, BATCH>,
    weighted: array<vec4f, BATCH>,
}

fn batch_at(row: u32, first: u32) -> Batch {
    var batch: Batch;
    for (var turn = 0u; turn < BATCH; turn++) {
        let column = 4u * (first + turn * THREADS + thread);
        let place = place_in_x(row, column);
        batch.raw[turn] = x_quad(place.x, place.y, args.cols);
        batch.weighted[turn] = batch.raw[turn] {{ "* norm_quad(0u, column, args.cols)" if norm }};
    }
    return batch;
}

// Returns what the row's products must be multiplied by.
fn narrow_row(row: u32) -> f32 {
    let count = args.chunks * QUADS;
    var squares = 0.0;
    var gain = 1.0;
    # if narrowing in ["row", "half"]
    var top = 0u;
    for (var first = 0u; first < count; first += BATCH * THREADS) {
        var batch = batch_at(row, first);
        for (var turn = 0u; turn < BATCH; turn++) {
            squares += dot(batch.raw[turn], batch.raw[turn]);
            top = max(top, largest_magnitude_bits(batch.weighted[turn]));
        }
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

    for (var first = 0u; first < count; first += BATCH * THREADS) {
        var batch = batch_at(row, first);
        for (var turn = 0u; turn < BATCH; turn++) {
            let at = first + turn * THREADS + thread;
            let quad = batch.weighted[turn];
            # if narrowing == "none"
            squares += dot(batch.raw[turn], batch.raw[turn]);
            # endif
            if at < count {
                put_quad(at, {{ "round" if narrowing == "row" }}(quad * gain));
            }
        }
    }
    return {{ "factor" if narrowing in ["row", "half"] else "inverse_root_of(squares)" }};
}

fn stored(quad: vec4f) -> {{ quad_type }} {
    # if quad_type == "u32"
    return pack4xI8(vec4i(quad));
    # elif quad_type == "vec2u"
    return f16_words(quad{{ ".xzyw" if is_coded }});
    # else
    return quad;
    # endif
}

// For `gemv.wgsl`, whose neighbouring threads take neighbouring chunks, in *vectors* of 16 bytes.
fn transposed(quad: u32) -> u32 {
    return (quad % QUADS / VECTOR_QUADS * args.stride + quad / QUADS) * VECTOR_QUADS + quad % VECTOR_QUADS;
}
