// Products on cooperative matrices of `f16`. A grid of subgroups, the teams, shares out a tile of tokens by a block of
// slots. A stage of 64 columns waits in registers while the one before it is multiplied.
//
// Memory holds octets of eight columns. Under coded weights, each quad's columns are in the order 0, 2, 1, 3.
# include "product"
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
const GAIN = {{ "64.0" if layout in ["affine", "bf16"] else "1.0" }};

alias Inputs = coop_mat{{ SIDE }}x{{ SIDE }}<f16, A>;
alias Weights = coop_mat{{ SIDE }}x{{ SIDE }}<f16, B>;
alias Sums = coop_mat{{ SIDE }}x{{ SIDE }}<f32, C>;

// Elements of `stage` in an octet. Metal loads matrices only from arrays of their own scalars.
const SPREAD = {{ 8 if scalar_stage else 2 }}u;
// The block's rows, and then the tile's.
var<workgroup> stage: array<{{ "f16" if scalar_stage else "vec4h" }}, (BLOCK + TOKENS) * PITCH * SPREAD>;
// One matrix of each team, on its way out.
var<workgroup> results: array<f32, TEAMS * AREA>;
// For each place in the tile.
var<workgroup> rows: array<u32, TOKENS>;
var<workgroup> gains: array<f32, TOKENS>;

fn put(row: u32, octet: u32, words: vec4u) {
    let start = (row * PITCH + octet) * SPREAD;
    # if scalar_stage
    #   for at in range(8)
    stage[start + {{ at }}u] = bitcast<vec2h>(words[{{ at // 2 }}])[{{ at % 2 }}];
    #   endfor
    # else
    stage[start] = bitcast<vec4h>(words.xy);
    stage[start + 1u] = bitcast<vec4h>(words.zw);
    # endif
}

fn weight_words(chunk: Chunk, quad: u32) -> vec2u {
    # if layout == "f16"
    return select(chunk.words.xy, chunk.words.zw, quad == 1u);
    # elif not is_coded or scalar_stage
    return f16_words(GAIN * weight_quad(chunk, quad){{ ".xzyw" if is_coded }});
    # else
    // A code in the low bits of 1024 is 1024 more than itself. Metal's fast math might not subtract that first.
    let middle = {{ 1 if layout == "ternary" else 128 if table else 2 ** (BITS - 1) }}.0;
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
        put(slot, thread % STAGE_CHUNKS * QUADS / 2u + octet, words);
    }
}

// The slot that this thread stages in a turn, or more than there are. Under a gate, each turn keeps to one matrix
// if it can, and else each subgroup does.
fn staged_slot(turn: u32) -> u32 {
    let at = (turn * THREADS + thread) / STAGE_CHUNKS;
    return {{ "select(at, at % (BLOCK / 2u) * 2u + at / (BLOCK / 2u), at < BLOCK)" if finish == "gate" else "at" }};
}

fn fetch(slot: u32, index: u32) -> Chunk {
    # for it in range(1, SEGMENTS)
    if {{ "slot % 2u" if finish == "gate" else "segment" }} == {{ it }}u {
        return weights_{{ it }}_chunk(matrix_row(slot), index);
    }
    # endfor
    return weights_0_chunk(matrix_row(slot), index);
}

fn inputs_at(place: u32, octet: u32) -> Inputs {
    return coopLoadT<Inputs>(&stage[((BLOCK + place) * PITCH + octet) * SPREAD], PITCH * SPREAD);
}

fn weights_at(slot: u32, octet: u32) -> Weights {
    return coopLoad<Weights>(&stage[(slot * PITCH + octet) * SPREAD], PITCH * SPREAD);
}

fn first_results() -> Sums { return coopLoadT<Sums>(&results[0], SIDE); }
fn multiply_add(inputs: Inputs, weights: Weights, sums: Sums) -> Sums { return coopMultiplyAdd(inputs, weights, sums); }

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

# macro fetch_stage(depth)
    # for turn in range(octet_turns)
    octet_{{ turn }} = quads[start_{{ turn }} + {{ depth }} * STAGE_OCTETS];
    # endfor
    # for turn in range(chunk_turns)
    chunk_{{ turn }} = fetch(staged_slot({{ turn }}u), {{ depth }} * STAGE_CHUNKS + thread % STAGE_CHUNKS);
    # endfor
# endmacro

fn run() {
    if !locate(BLOCK) {
        return;
    }
    // Lets the compiler drop the tests that every thread passes.
    thread %= THREADS;
    # for turn in range(chunk_turns)
    var chunk_{{ turn }}: Chunk;
    # endfor
    # for turn in range(octet_turns)
    let place_{{ turn }} = ({{ turn }}u * THREADS + thread) / STAGE_OCTETS % TOKENS;
    let start_{{ turn }} = input_row(place_{{ turn }}) * args.stride * QUADS / 2u + thread % STAGE_OCTETS;
    var octet_{{ turn }}: vec4u;
    # endfor
    {{ fetch_stage("0u") }}

    for (var place = thread; place < TOKENS; place += THREADS) {
        rows[place] = output_row(place);
        gains[place] = factors_of_rows[input_row(place)] / GAIN;
    }
    for (var at = thread; at < AREA; at += THREADS) {
        results[at] = 0.0;
    }
    workgroupBarrier();
    # for matrix in range(down * across)
    var sums_{{ matrix }} = first_results();
    # endfor

    // Subgroups that are smaller than they might have been leave some with only staging to do.
    let team = thread / subgroup_size;
    let first_place = team / TEAMS_ACROSS * {{ down }}u * SIDE;
    let own_slot = team % TEAMS_ACROSS * {{ across }}u * SIDE;
    let stages = args.chunks / STAGE_CHUNKS;
    for (var depth = 1u; depth <= stages; depth++) {
        # for turn in range(chunk_turns)
        if staged_slot({{ turn }}u) < BLOCK {
            put_chunk(staged_slot({{ turn }}u), chunk_{{ turn }});
        }
        # endfor
        # for turn in range(octet_turns)
        put(BLOCK + place_{{ turn }}, thread % STAGE_OCTETS, octet_{{ turn }});
        # endfor
        workgroupBarrier();
        // With no branch around it, which would make the compiler wait for it.
        {{ fetch_stage("min(depth, stages - 1u)") }}
        if team < TEAMS {
            for (var octet = 0u; octet < STAGE_OCTETS; octet += SIDE / 8u) {
                # for it in range(down)
                let inputs_{{ it }} = inputs_at(first_place + {{ it }}u * SIDE, octet);
                # endfor
                # for column in range(across)
                let weights_of_{{ column }} = weights_at(own_slot + {{ column }}u * SIDE, octet);
                #   for it in range(down)
                #     set sums = "sums_" ~ (it * across + column)
                {{ sums }} = multiply_add(inputs_{{ it }}, weights_of_{{ column }}, {{ sums }});
                #   endfor
                # endfor
            }
        }
        workgroupBarrier();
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
