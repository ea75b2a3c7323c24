// What both kernels of products share. A workgroup multiplies a tile of `TOKENS` input rows by a block of slots. A slot
// is a row of one segment; under a gate, slots take the two segments in turn.
//
// With experts, an output row is a pair of a token and one of its choices, and all in a tile have one expert. The `route` says how
// that is found: it is "indexed" or "grouped", or the product does its own "routing". If "summed", an output row is a token's
// whole mixture, as a product with its experts side by side.
# include "weights"
# if route == "routing"
#   include "routing"
# endif

// Slots for each column of the output.
const SLOTS_PER_COLUMN = {{ 2 if finish == "gate" else 1 }}u;

var<private> tile: u32;
var<private> segment: u32;
// The block's first slot, and the slots in its segment.
var<private> first_slot: u32;
var<private> slots: u32;
// The expert's first row in this piece.
var<private> first_row: u32;
// Its first among the biases of all.
var<private> first_bias: u32;

// Neighbours share a block, which is then read from memory once.
fn locate(block_slots: u32) {
    tile = group % args.tiles;
    first_slot = group / args.tiles * block_slots;
    segment = 0u;
    slots = args.count_0 * SLOTS_PER_COLUMN;
    # for next in range(1, SEGMENTS) if finish != "gate"
    if first_slot >= slots {
        first_slot -= divide_up(slots, block_slots) * block_slots;
        segment = {{ next }}u;
        slots = args.count_{{ next }};
    }
    # endfor
}

// Whether the tile's expert lies in this piece. If not, the workgroup has nothing to do.
fn find_expert() -> bool {
    # if route in ["none", "summed"]
    first_row = 0u;
    first_bias = 0u;
    return true;
    # elif route == "routing"
    rank_experts(tile / args.choices);
    first_row = ranked[tile % args.choices] * args.count_0;
    first_bias = first_row;
    return true;
    # else
    let of_stack = {{ "chosen[tile]" if route == "indexed" else "tiles[tile * (TOKENS + 1u) + TOKENS]" }};
    let expert = of_stack - args.first_expert;
    first_row = expert * args.count_0;
    first_bias = of_stack * args.width_0;
    return expert < args.experts;
    # endif
}

// The output row at a place in the tile, or `NONE`.
fn output_row(place: u32) -> u32 {
    # if route == "none"
    return select(NONE, tile * TOKENS + place, tile * TOKENS + place < args.rows);
    # elif route == "grouped"
    return tiles[tile * (TOKENS + 1u) + place];
    # else
    return tile;
    # endif
}

// An empty place repeats the first, so that loads need no test.
fn input_row(place: u32) -> u32 {
    let row = output_row(place);
    return select(row, output_row(0u), row == NONE) {{ "/ args.outputs_per_input" if route not in ["none", "summed"] }};
}

// For a slot of the block. One past the end repeats the last.
fn matrix_row(slot: u32) -> u32 {
    return first_row + min(first_slot + slot, slots - 1u) / SLOTS_PER_COLUMN;
}

# for index in range(SEGMENTS)
fn completed_{{ index }}(column: u32, product: f32) -> f32 {
    return product * args.multiplier_{{ index }} {{ "+ bias_" ~ index ~ "_at(first_bias + column)" if biased[index] and route != "summed" }};
}
# endfor

# if route == "summed"
// The pair that a chunk of the input belongs to.
fn pair_of(chunk: u32) -> u32 { return tile * args.choices + chunk / args.expert_chunks; }
# endif

// What a slot's product is added to.
fn addend(row: u32, slot: u32) -> f32 {
    # if route == "summed"
    let column = min(first_slot + slot, slots - 1u);
    let at = row * args.width_0 + column;
    var sum = {{ "residual_at(at)" if residual else "0.0" }};
    #   if shared_product
    sum += shared_product_at(at) {{ "* sigmoid(shared_gate_at(row))" if shared_gate }};
    #   endif
    #   if biased[0]
    for (var pair = row * args.choices; pair < (row + 1u) * args.choices; pair++) {
        sum += shares[pair] * bias_0_at(chosen[pair] * args.width_0 + column);
    }
    #   endif
    return sum;
    # elif finish == "residual"
    let column = args.first_column + min(first_slot + slot, slots - 1u);
    return residual_at(select(row, 0u, row == NONE) * args.width_0 + column);
    # else
    return 0.0;
    # endif
}

// Stores the product of a slot. Under a gate the slot is even, and `other` is the product of the one after it.
// Otherwise it is the addend.
fn store(row: u32, slot: u32, product: f32, other: f32) {
    if row == NONE || first_slot + slot >= slots {
        return;
    }
    let column = args.first_column + (first_slot + slot) / SLOTS_PER_COLUMN;
    # if finish == "gate"
    let up = {{ of_up }}(completed_1(column, other));
    out_0_set(row * args.width_0 + column, {{ activation }}(completed_0(column, product)) * up);
    # elif finish == "activate"
    out_0_set(row * args.width_0 + column, {{ activation }}(completed_0(column, product)));
    # else
    #   for index in range(SEGMENTS)
    if segment == {{ index }}u {
        out_{{ index }}_set(row * args.width_{{ index }} + column, completed_{{ index }}(column, product) + other);
    }
    #   endfor
    # endif
}
