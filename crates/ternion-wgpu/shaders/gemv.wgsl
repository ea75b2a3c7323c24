// Products without matrix instructions. A team of `2 ^ args.log_lanes` takes four slots, and its threads take their
// chunks in turn. With `STAGED_QUADS` the workgroup narrows its one input row itself, while its first weights are on
// their way.
# include "product"
# set is_packed = quad_type == "u32"
# set is_staged = STAGED_QUADS is defined
// Packed products are signed, so codes that fill a byte are taken less 128.
# set is_centred = is_packed and layout == "affine" and (BITS == 8 or table or lattice)

# if is_staged
#   include "input"
var<workgroup> quads: array<{{ "vec4u" if is_packed else "vec4f" }}, STAGED_QUADS / VECTOR_QUADS>;
var<workgroup> steps: array<f32, STAGED_QUADS / QUADS>;

// Only Vulkan has packed quads, and it writes no more of a vector than it is asked to.
fn put_quad(at: u32, quad: vec4f) { quads[transposed(at) / VECTOR_QUADS]{{ "[at % 4u]" if is_packed }} = stored(quad); }
fn put_step(chunk: u32, step: f32) { steps[chunk] = step; }
# endif

const VECTORS = QUADS / VECTOR_QUADS;

alias Chunks = array<Chunk, 4>;

# if route == "summed"
fn fetch(own_rows: vec4u, of_all: u32) -> Chunks {
    let rows = own_rows + chosen[pair_of(of_all)] * args.count_0;
    let index = of_all % args.expert_chunks;
# else
fn fetch(rows: vec4u, index: u32) -> Chunks {
# endif
    # for it in range(1 if finish == "gate" else SEGMENTS) | reverse
    #   set odd = 1 if finish == "gate" else it
    {{ "if segment == " ~ it ~ "u" if it > 0 }} {
        return Chunks(
            weights_{{ it }}_chunk(rows.x, index), weights_{{ odd }}_chunk(rows.y, index),
            weights_{{ it }}_chunk(rows.z, index), weights_{{ odd }}_chunk(rows.w, index),
        );
    }
    # endfor
}

# if is_packed
alias Codes = vec4u;
alias Dots = vec4i;
alias Total = i32;

fn codes_of(chunks: Chunks, quad: u32) -> Codes {
    let codes = Codes({% for slot in range(4) %}code_bytes(chunks[{{ slot }}], quad), {% endfor %});
    return codes {{ "^ Codes(128u * LOW_BYTES)" if is_centred }};
}

fn dots_of(codes: Codes, quad: u32) -> Dots {
    return Dots({% for slot in range(4) %}dot4I8Packed(codes[{{ slot }}], quad), {% endfor %});
}

fn total_of(quad: u32) -> Total { return dot4I8Packed(LOW_BYTES, quad); }
# else
alias Codes = mat4x4f;
alias Dots = vec4f;
alias Total = f32;

fn codes_of(chunks: Chunks, quad: u32) -> Codes {
    return Codes({% for slot in range(4) %}code_quad(chunks[{{ slot }}], quad), {% endfor %});
}

fn dots_of(codes: Codes, quad: vec4f) -> Dots { return quad * codes; }
fn total_of(quad: vec4f) -> Total { return total(quad); }
# endif

// For each token, four sums from each piece of a team that lies in one subgroup.
const PARTS = 4u * THREADS / min(LEAST_SUBGROUP, LEAST_LANES);
var<workgroup> parts: array<f32, TOKENS * PARTS>;

fn hand_in(token: u32, sums: vec4f, piece: u32) {
    let start = token * PARTS + (thread >> firstTrailingBit(piece)) * 4u;
    # if MOST_SUBGROUP > 1
    // Twice over, a thread gives half of its sums away. That leaves it with those of slot `thread % 4`.
    let is_odd = thread % 2u == 1u;
    let is_high = thread % 4u >= 2u;
    let pair = select(sums.xz, sums.yw, is_odd) + subgroupShuffleXor(select(sums.yw, sums.xz, is_odd), 1u);
    var sum = select(pair.x, pair.y, is_high) + subgroupShuffleXor(select(pair.y, pair.x, is_high), 2u);
    for (var apart = 4u; apart < MOST_SUBGROUP; apart *= 2u) {
        if apart < piece {
            sum += subgroupShuffleXor(sum, apart);
        }
    }
    if (thread & (piece - 1u)) < 4u {
        parts[start + thread % 4u] = sum;
    }
    # else
    for (var slot = 0u; slot < 4u; slot++) {
        parts[start + slot] = sums[slot];
    }
    # endif
}

fn collected(token: u32, slot: u32, pieces: u32) -> f32 {
    var sum = 0.0;
    for (var piece = slot / 4u * pieces; piece < (slot / 4u + 1u) * pieces; piece++) {
        sum += parts[token * PARTS + 4u * piece + slot % 4u];
    }
    return sum;
}

fn run() {
    let lanes = 1u << args.log_lanes;
    let log_block = firstTrailingBit(4u * THREADS) - args.log_lanes;
    if !locate(1u << log_block) {
        return;
    }
    let slot = (thread >> args.log_lanes) * 4u;
    let rows = vec4u(matrix_row(slot), matrix_row(slot + 1u), matrix_row(slot + 2u), matrix_row(slot + 3u));
    var index = thread & (lanes - 1u);
    var next = fetch(rows, min(index, args.chunks - 1u));
    # if route == "routing"
    if group == tile && tile % args.choices == 0u {
        store_routing(tile / args.choices);
    }
    # endif

    # if TOKENS == 1
    let early_addend = addend(output_row(0u), thread);
    # endif
    # if is_staged
    let factor = narrow_row(input_row(0u));
    workgroupBarrier();
    # endif
    # for token in range(TOKENS)
    let input_{{ token }} = {{ "0u" if is_staged else "input_row(" ~ token ~ "u)" }};
    var sums_{{ token }} = vec4f();
    # endfor

    for (; index < args.chunks; index += lanes) {
        let chunks = next;
        // With no branch around it, which would make the compiler wait for it.
        next = fetch(rows, select(index, index + lanes, index + lanes < args.chunks));
        for (var run = 0u; run < RUNS; run++) {
            # for token in range(TOKENS)
            var dots_{{ token }} = Dots();
            var total_{{ token }} = Total();
            # endfor
            for (var at = 0u; at < VECTORS / RUNS; at++) {
                let vector = run * (VECTORS / RUNS) + at;
                # for it in range(VECTOR_QUADS)
                let codes_{{ it }} = codes_of(chunks, vector * VECTOR_QUADS + {{ it }}u);
                # endfor
                # for token in range(TOKENS)
                let vector_{{ token }} = quads[(input_{{ token }} * VECTORS + vector) * args.stride + index];
                #   for it in range(VECTOR_QUADS)
                #     set quad = "vector_" ~ token ~ ("[" ~ it ~ "]" if is_packed else "")
                dots_{{ token }} += dots_of(codes_{{ it }}, {{ quad }});
                total_{{ token }} += total_of({{ quad }});
                #   endfor
                # endfor
            }
            let scalings = transpose(mat4x2f(
                {% for slot in range(4) %}scaling_of(chunks[{{ slot }}], run), {% endfor %}
            ));
            let biases = scalings[1] {{ "+ 128.0 * scalings[0]" if is_centred }};
            # for token in range(TOKENS)
            {
                var part = scalings[0] * vec4f(dots_{{ token }});
                # if is_coded
                part += biases * f32(total_{{ token }});
                # endif
                # if narrowing == "chunk"
                part *= steps[input_{{ token }} * args.chunks + index];
                # endif
                sums_{{ token }} += part {{ "* shares[pair_of(index)]" if route == "summed" }};
            }
            # endfor
        }
    }

    let piece = min(lanes, subgroup_size);
    # for token in range(TOKENS)
    hand_in({{ token }}u, sums_{{ token }}, piece);
    # endfor
    workgroupBarrier();
    let pieces = lanes >> firstTrailingBit(piece);
    for (var at = thread * SLOTS_PER_COLUMN; at < TOKENS << log_block; at += THREADS * SLOTS_PER_COLUMN) {
        let token = at >> log_block;
        let own = at - (token << log_block);
        # if not is_staged
        let factor = factors_of_rows[input_row(token)];
        # endif
        # if finish == "gate"
        let other = collected(token, own + 1u, pieces) * factor;
        # else
        let other = {{ "early_addend" if TOKENS == 1 else "addend(output_row(token), own)" }};
        # endif
        store(output_row(token), own, collected(token, own, pieces) * factor, other);
    }
}
