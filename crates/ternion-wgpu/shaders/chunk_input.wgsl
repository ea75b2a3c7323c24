// Input rows as 8-bit codes with a step for each chunk. A workgroup narrows `TOKENS` rows at once, and a thread an *octet* of
// columns in each. The includer says which rows, in `source_row`, and where they go, in `put_codes` and `put_step`.
# include "input_place"

const CHUNK_OCTETS = QUADS / 2u;
const RUN_OCTETS = CHUNK_OCTETS / RUNS;

alias Octet = array<vec4f, 2>;

// A thread's next `BATCH` octets, `THREADS` apart. Their loads overlap.
struct Batch {
    rows: array<array<Octet, TOKENS>, BATCH>,
    weights: array<Octet, BATCH>,
}

fn octet_of_row(row: u32, column: u32) -> Octet {
    let place = place_in_x(row, column);
    return Octet(x_quad(place.x, place.y, args.cols), x_quad(place.x, place.y + 4u, args.cols));
}

fn batch_at(first: u32) -> Batch {
    var batch: Batch;
    # for turn in range(BATCH)
    {
        let column = 8u * (first + {{ turn }}u * THREADS + thread);
        # for token in range(TOKENS)
        batch.rows[{{ turn }}][{{ token }}] = octet_of_row(source_row({{ token }}u), column);
        # endfor
        # if norm
        batch.weights[{{ turn }}] = Octet(norm_quad(0u, column, args.cols), norm_quad(0u, column + 4u, args.cols));
        # endif
    }
    # endfor
    return batch;
}

fn rounded_bytes(quad: vec4f) -> u32 {
    // Adding 1.5 * 2^23 rounds to an integer in the low bits, and GPUs add far faster than they convert.
    let bits = bitcast<vec4u>(quad + 12582912.0);
    return insertBits(insertBits(insertBits(bits.x, bits.y, 8u, 8u), bits.z, 16u, 8u), bits.w, 24u, 8u);
}

// Returns the sum of its squares.
fn narrow_octet(token: u32, at: u32, raw: Octet, weights: Octet) -> f32 {
    let low = raw[0] {{ "* weights[0]" if norm }};
    let high = raw[1] {{ "* weights[1]" if norm }};
    let own_top = max(max(largest_magnitude_bits(low), largest_magnitude_bits(high)), bitcast<u32>(1e-30f));
    let top = from_bits(team_max(own_top, CHUNK_OCTETS));
    let codes = vec2u(rounded_bytes(low * (127.0 / top)), rounded_bytes(high * (127.0 / top)));
    let run_total = team_sum(f32(dot4I8Packed(0x01010101u, codes.x) + dot4I8Packed(0x01010101u, codes.y)), RUN_OCTETS);
    if at < args.chunks * CHUNK_OCTETS {
        // Neighbouring threads of `gemv.wgsl` take neighbouring chunks, in *vectors* of two octets.
        put_codes(token, at % CHUNK_OCTETS / 2u * args.stride + at / CHUNK_OCTETS, at % 2u, codes);
        if at % RUN_OCTETS == 0u {
            // The step, and the sum of the run's numbers, which the weights' bias multiplies.
            put_step(token, at / RUN_OCTETS, top / 127.0 * vec2f(1.0, run_total));
        }
    }
    return dot(raw[0], raw[0]) + dot(raw[1], raw[1]);
}

fn narrow_batch(first: u32, batch: Batch) -> vec4f {
    var squares = vec4f();
    # for turn in range(BATCH)
    #   for token in range(TOKENS)
    squares[{{ token }}] +=
        narrow_octet({{ token }}u, first + {{ turn }}u * THREADS + thread, batch.rows[{{ turn }}][{{ token }}], batch.weights[{{ turn }}]);
    #   endfor
    # endfor
    return squares;
}

// Narrows the batch that was loaded from `first`, and those that follow so far `apart`. Returns what each row's products
// must be multiplied by.
fn narrow_rows(batch: Batch, first: u32, apart: u32) -> vec4f {
    var squares = narrow_batch(first, batch);
    for (var next = first + apart; next < args.chunks * CHUNK_OCTETS; next += apart) {
        squares += narrow_batch(next, batch_at(next));
    }
    # if norm
    let sums = {{ "vec4f(team_sum(squares.x, THREADS))" if TOKENS == 1 else "team_sums(squares, THREADS)" }};
    return inverseSqrt(sums / f32(args.cols) + args.eps);
    # else
    return vec4f(1.0);
    # endif
}
