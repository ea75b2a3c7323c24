// Products on cooperative matrices of `f16`. Four subgroups, two by two, each hold `DOWN` matrices of tokens by
// `ACROSS` of slots. A stage of `DEPTH` columns waits in registers while the one before it is multiplied.
# include "product"

const BLOCK = 2u * ACROSS * SIDE;
const DEPTH_QUADS = DEPTH / 4u;
const DEPTH_CHUNKS = DEPTH_QUADS / QUADS;
// In quads. The padding spreads rows over the banks.
const PITCH = DEPTH_QUADS + 2u;
const AREA = SIDE * SIDE;
// Keeps small weights clear of the subnormal numbers.
const GAIN = {{ "64.0" if layout in ["affine", "bf16"] else "1.0" }};
# set chunk_turns = (2 * ACROSS * SIDE * DEPTH // 4 // QUADS + THREADS - 1) // THREADS
# set quad_turns = (TOKENS * DEPTH // 4 + THREADS - 1) // THREADS

alias Inputs = coop_mat{{ SIDE }}x{{ SIDE }}<f16, A>;
alias Weights = coop_mat{{ SIDE }}x{{ SIDE }}<f16, B>;
alias Sums = coop_mat{{ SIDE }}x{{ SIDE }}<f32, C>;

// Metal loads matrices only from arrays of scalars.
const SCALARS = {{ 4 if scalar_stage else 1 }}u;
// The block's rows, and then the tile's.
var<workgroup> stage: array<{{ "f16" if scalar_stage else "vec4h" }}, (BLOCK + TOKENS) * PITCH * SCALARS>;
// One matrix of each subgroup, on its way out.
var<workgroup> results: array<f32, 4u * AREA>;

fn put(row: u32, quad: u32, values: vec4h) {
    # if scalar_stage
    for (var at = 0u; at < 4u; at++) {
        stage[(row * PITCH + quad) * 4u + at] = values[at];
    }
    # else
    stage[row * PITCH + quad] = values;
    # endif
}

fn fetch(slot: u32, index: u32) -> Chunk {
    # for it in range(1, SEGMENTS)
    if {{ "slot % 2u" if finish == "gate" else "segment" }} == {{ it }}u {
        return weights_{{ it }}_chunk(matrix_row(slot), index);
    }
    # endfor
    return weights_0_chunk(matrix_row(slot), index);
}

fn put_chunk(at: u32, chunk: Chunk) {
    if at < BLOCK * DEPTH_CHUNKS {
        # for quad in range(QUADS)
        put(at / DEPTH_CHUNKS, at % DEPTH_CHUNKS * QUADS + {{ quad }}u, vec4h(weight_quad(chunk, {{ quad }}u, GAIN)));
        # endfor
    }
}

fn inputs_at(row: u32, quad: u32) -> Inputs {
    return coopLoadT<Inputs>(&stage[((BLOCK + row) * PITCH + quad) * SCALARS], PITCH * SCALARS);
}

fn weights_at(row: u32, quad: u32) -> Weights {
    return coopLoad<Weights>(&stage[(row * PITCH + quad) * SCALARS], PITCH * SCALARS);
}

fn first_results() -> Sums { return coopLoadT<Sums>(&results[0], SIDE); }
fn multiply_add(inputs: Inputs, weights: Weights, sums: Sums) -> Sums { return coopMultiplyAdd(inputs, weights, sums); }

fn store_matrices(sums: Sums, down: u32, across: u32) {
    workgroupBarrier();
    if thread < 4u * subgroup_size {
        coopStoreT(sums, &results[thread / subgroup_size * AREA], SIDE);
    }
    workgroupBarrier();
    for (var at = thread * SLOTS_PER_COLUMN; at < 4u * AREA; at += THREADS * SLOTS_PER_COLUMN) {
        let place = (at / AREA / 2u * DOWN + down) * SIDE + at % AREA / SIDE;
        let slot = (at / AREA % 2u * ACROSS + across) * SIDE + at % SIDE;
        let factor = factors_of_rows[input_row(place)] / GAIN;
        store(output_row(place), slot, results[at] * factor, results[at | 1u] * factor);
    }
}

# macro fetch_stage(depth)
    # for turn in range(chunk_turns)
    chunk_{{ turn }} = fetch(({{ turn }}u * THREADS + thread) / DEPTH_CHUNKS, {{ depth }} * DEPTH_CHUNKS + thread % DEPTH_CHUNKS);
    # endfor
    # for turn in range(quad_turns)
    quad_{{ turn }} = quads[start_{{ turn }} + {{ depth }} * DEPTH_QUADS];
    # endfor
# endmacro

fn run() {
    if !locate(BLOCK) {
        return;
    }
    # for turn in range(chunk_turns)
    var chunk_{{ turn }}: Chunk;
    # endfor
    # for turn in range(quad_turns)
    let place_{{ turn }} = ({{ turn }}u * THREADS + thread) / DEPTH_QUADS % TOKENS;
    let start_{{ turn }} = input_row(place_{{ turn }}) * QUADS * args.stride + thread % DEPTH_QUADS;
    var quad_{{ turn }}: vec4h;
    # endfor
    {{ fetch_stage("0u") }}

    for (var at = thread; at < AREA; at += THREADS) {
        results[at] = 0.0;
    }
    workgroupBarrier();
    # for sum in range(DOWN * ACROSS)
    var sums_{{ sum }} = first_results();
    # endfor

    let team = thread / subgroup_size;
    let stages = args.chunks / DEPTH_CHUNKS;
    for (var depth = 1u; depth <= stages; depth++) {
        # for turn in range(chunk_turns)
        put_chunk({{ turn }}u * THREADS + thread, chunk_{{ turn }});
        # endfor
        # for turn in range(quad_turns)
        put(BLOCK + place_{{ turn }}, thread % DEPTH_QUADS, quad_{{ turn }});
        # endfor
        workgroupBarrier();
        if depth < stages {
            {{ fetch_stage("depth") }}
        }
        // Subgroups that are smaller than they might have been leave some with only staging to do.
        if team < 4u {
            for (var quad = 0u; quad < DEPTH_QUADS; quad += SIDE / 4u) {
                # for down in range(DOWN)
                let inputs_{{ down }} = inputs_at((team / 2u * DOWN + {{ down }}u) * SIDE, quad);
                # endfor
                # for across in range(ACROSS)
                let weights_of_{{ across }} = weights_at((team % 2u * ACROSS + {{ across }}u) * SIDE, quad);
                #   for down in range(DOWN)
                #     set sums = "sums_" ~ (down * ACROSS + across)
                {{ sums }} = multiply_add(inputs_{{ down }}, weights_of_{{ across }}, {{ sums }});
                #   endfor
                # endfor
            }
        }
        workgroupBarrier();
    }

    # for sum in range(DOWN * ACROSS)
    store_matrices(sums_{{ sum }}, {{ sum // ACROSS }}u, {{ sum % ACROSS }}u);
    # endfor
}
