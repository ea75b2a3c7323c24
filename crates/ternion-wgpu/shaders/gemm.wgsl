// Products on cooperative matrices of `f16`. A grid of subgroups, the teams, shares out a tile of tokens by a block of
// slots. While a stage of 64 columns is multiplied, the next one's inputs are on their way to registers. Weights come
// from further off, so they are fetched `AHEAD` stages at a time.
//
// Memory holds octets of eight columns. Under coded weights, each quad's columns are in the order 0, 2, 1, 3.
# include "product"
# include "stage"
# set down = TOKENS // TEAMS_DOWN // SIDE
# set across = BLOCK // TEAMS_ACROSS // SIDE
# set chunk_turns = (BLOCK * 16 // QUADS + THREADS - 1) // THREADS
# set octet_turns = (TOKENS * 8 + THREADS - 1) // THREADS

const TEAMS = TEAMS_DOWN * TEAMS_ACROSS;
const STAGE_OCTETS = 8u;
const STAGE_CHUNKS = 2u * STAGE_OCTETS / QUADS;
// In octets. The padding spreads rows over the banks.
const PITCH = STAGE_OCTETS + 1u;
const AREA = SIDE * SIDE;
// Keeps small weights clear of the subnormal numbers.
const GAIN = {{ "64.0" if layout in ["affine", "bf16", "fp8"] else "1.0" }};

// The block's rows, and then the tile's.
var<workgroup> stage: array<Staged, (BLOCK + TOKENS) * PITCH * SPREAD>;
// One matrix of each team, on its way out.
var<workgroup> results: array<f32, TEAMS * AREA>;
// For each place in the tile.
var<workgroup> rows: array<u32, TOKENS>;
var<workgroup> gains: array<f32, TOKENS>;

fn weight_words(chunk: Chunk, quad: u32) -> vec2u {
    # if layout == "f16"
    return select(chunk.words.xy, chunk.words.zw, quad == 1u);
    # elif not is_coded or is_metal
    return f16_words(GAIN * weight_quad(chunk, quad){{ ".xzyw" if is_coded }});
    # else
    // A code in the low bits of 1024 is 1024 more than itself. Metal's fast math might not subtract that first.
    let middle = {{ 1 if layout == "ternary" else 128 if lattice else (table | min + table | max) // 2 if table else 2 ** (BITS - 1) }}.0;
    let bytes = code_bytes(chunk, quad);
    let raised = vec2u(bytes, bytes >> 8u) & vec2u(0x00ff00ffu) | vec2u(0x64006400u);
    var pairs = array(bitcast<vec2h>(raised.x) - f16(1024.0 + middle), bitcast<vec2h>(raised.y) - f16(1024.0 + middle));
    #   if layout == "affine"
    let scaling = GAIN * scaling_of(chunk, quad * RUNS / QUADS);
    let scale = vec2h(f16(scaling.x));
    let bias = vec2h(f16(scaling.y + middle * scaling.x));
    pairs = array(fma(pairs[0], scale, bias), fma(pairs[1], scale, bias));
    #   endif
    return vec2u(bitcast<u32>(pairs[0]), bitcast<u32>(pairs[1]));
    # endif
}

fn put_chunk(slot: u32, chunk: Chunk) {
    for (var octet = 0u; octet < QUADS / 2u; octet++) {
        let words = vec4u(weight_words(chunk, 2u * octet), weight_words(chunk, 2u * octet + 1u));
        put_octet(slot * PITCH + thread % STAGE_CHUNKS * QUADS / 2u + octet, words);
    }
}

// The slot that this thread stages in a turn, or more than there are. Under a gate, neighbouring threads keep to one
// matrix.
fn staged_slot(turn: u32) -> u32 {
    let at = (turn * THREADS + thread) / STAGE_CHUNKS;
    return {{ "select(at, at % (BLOCK / 2u) * 2u + at / (BLOCK / 2u), at < BLOCK)" if finish == "gate" else "at" }};
}

// A thread's chunks of `AHEAD` stages.
alias Chunks = array<Chunk, AHEAD>;

fn fetch(slot: u32, first: u32, stages: u32) -> Chunks {
    let row = matrix_row(slot);
    # for it in range(AHEAD)
    let index_{{ it }} = min(first + {{ it }}u, stages - 1u) * STAGE_CHUNKS + thread % STAGE_CHUNKS;
    # endfor
    # for matrix in range(SEGMENTS) | reverse
    {{ "if " ~ ("slot % 2u" if finish == "gate" else "segment") ~ " == " ~ matrix ~ "u" if matrix > 0 }} {
        return Chunks({% for it in range(AHEAD) %}weights_{{ matrix }}_chunk(row, index_{{ it }}), {% endfor %});
    }
    # endfor
}

fn first_results() -> Sums { return coopLoadT<Sums>(&results[0], SIDE); }

// The place in the tile and the slot of an element of `results`, when that holds each team's `matrix`.
fn spot_of(matrix: u32, at: u32) -> vec2u {
    let team = vec2u(at / AREA / TEAMS_ACROSS, at / AREA % TEAMS_ACROSS);
    let own = vec2u(matrix / {{ across }}u, matrix % {{ across }}u);
    return (team * vec2u({{ down }}u, {{ across }}u) + own) * SIDE + vec2u(at % AREA / SIDE, at % SIDE);
}

fn store_results(matrix: u32) {
    const STEP = THREADS * SLOTS_PER_COLUMN;
    const TURNS = (TEAMS * AREA + STEP - 1u) / STEP;
    var others: array<f32, TURNS>;
    for (var turn = 0u; turn < TURNS; turn++) {
        let at = (turn * STEP + thread * SLOTS_PER_COLUMN) % (TEAMS * AREA);
        let spot = spot_of(matrix, at);
        others[turn] = {{ "results[at + 1u] * gains[spot.x]" if finish == "gate" else "addend(rows[spot.x], spot.y)" }};
    }
    for (var turn = 0u; turn < TURNS; turn++) {
        let at = turn * STEP + thread * SLOTS_PER_COLUMN;
        if at < TEAMS * AREA {
            let spot = spot_of(matrix, at);
            store(rows[spot.x], spot.y, results[at] * gains[spot.x], others[turn]);
        }
    }
}

// Neither has a branch around it, which would make the compiler wait for its loads.
# macro fetch_inputs(depth)
    # for turn in range(octet_turns)
    octet_{{ turn }} = quads[start_{{ turn }} + min({{ depth }}, stages - 1u) * STAGE_OCTETS];
    # endfor
# endmacro

# macro fetch_weights(first)
    # for turn in range(chunk_turns)
    next_{{ turn }} = fetch(staged_slot({{ turn }}u), {{ first }}, stages);
    # endfor
# endmacro

fn run() {
    locate(BLOCK);
    if !find_expert() {
        return;
    }
    // Lets the compiler drop the tests that every thread passes.
    thread %= THREADS;
    # for turn in range(chunk_turns)
    var next_{{ turn }}: Chunks;
    # endfor
    # for turn in range(octet_turns)
    let place_{{ turn }} = ({{ turn }}u * THREADS + thread) / STAGE_OCTETS % TOKENS;
    let start_{{ turn }} = input_row(place_{{ turn }}) * args.stride * QUADS / 2u + thread % STAGE_OCTETS;
    var octet_{{ turn }}: vec4u;
    # endfor
    let stages = args.chunks / STAGE_CHUNKS;
    {{ fetch_weights("0u") }}
    {{ fetch_inputs("0u") }}

    for (var place = thread; place < TOKENS; place += THREADS) {
        rows[place] = output_row(place);
        gains[place] = factors_of_rows[input_row(place)] / GAIN;
    }
    for (var at = thread; at < AREA; at += THREADS) {
        results[at] = 0.0;
    }
    workgroupBarrier();
    let zeros = first_results();
    # for matrix in range(down * across)
    var sums_{{ matrix }} = zeros;
    # endfor

    // Subgroups that are smaller than they might have been leave some with only staging to do.
    let team = thread / subgroup_size;
    let first_place = team / TEAMS_ACROSS * {{ down }}u * SIDE;
    let own_slot = team % TEAMS_ACROSS * {{ across }}u * SIDE;
    for (var first = 0u; first < stages; first += AHEAD) {
        # for turn in range(chunk_turns)
        var chunks_{{ turn }} = next_{{ turn }};
        # endfor
        {{ fetch_weights("first + AHEAD") }}
        for (var depth = first; depth < min(first + AHEAD, stages); depth++) {
            # for turn in range(chunk_turns)
            if staged_slot({{ turn }}u) < BLOCK {
                put_chunk(staged_slot({{ turn }}u), chunks_{{ turn }}[0]);
            }
            #   for it in range(1, AHEAD)
            chunks_{{ turn }}[{{ it - 1 }}] = chunks_{{ turn }}[{{ it }}];
            #   endfor
            # endfor
            # for turn in range(octet_turns)
            put_octet((BLOCK + place_{{ turn }}) * PITCH + thread % STAGE_OCTETS, octet_{{ turn }});
            # endfor
            workgroupBarrier();
            {{ fetch_inputs("depth + 1u") }}
            // NVIDIA does not unroll this itself, and then overlaps no load with a product.
            # set unrolled = 4 if SIDE == 16 else 1
            for (var done = 0u; done < STAGE_OCTETS && team < TEAMS; done += {{ unrolled }}u * SIDE / 8u) {
                # for step in range(unrolled)
                {
                    let octet = done + {{ step }}u * SIDE / 8u;
                    # for it in range(down)
                    let inputs_{{ it }} = left_at((BLOCK + first_place + {{ it }}u * SIDE) * PITCH + octet, PITCH);
                    # endfor
                    # for column in range(across)
                    let weights_of_{{ column }} = right_at((own_slot + {{ column }}u * SIDE) * PITCH + octet, PITCH);
                    #   for it in range(down)
                    #     set sums = "sums_" ~ (it * across + column)
                    {{ sums }} = multiply_add(inputs_{{ it }}, weights_of_{{ column }}, {{ sums }});
                    #   endfor
                    # endfor
                }
                # endfor
            }
            workgroupBarrier();
        }
    }

    for (var matrix = 0u; matrix < {{ down * across }}u; matrix++) {
        # for it in range(down * across)
        if matrix == {{ it }}u && team < TEAMS {
            coopStoreT(sums_{{ it }}, &results[team * AREA], SIDE);
        }
        # endfor
        workgroupBarrier();
        store_results(matrix);
        workgroupBarrier();
    }
}
