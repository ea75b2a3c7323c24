// Products without matrix instructions. A team of `LANES` takes four slots in each of its `PASSES`, and its threads take their
// chunks in turn. With `STAGED_QUADS` the workgroup narrows its input rows itself, while its first weights are on their way.
# include "product"
# set is_packed = quad_type == "u32"
# set is_staged = STAGED_QUADS is defined
// Packed products are signed, so codes that fill a byte are taken less 128.
# set is_centred = is_packed and layout == "affine" and (BITS == 8 or table or lattice)

const VECTORS = QUADS / VECTOR_QUADS;
const PASS_SLOTS = 4u * THREADS / LANES;
const BLOCK = PASSES * PASS_SLOTS;

var<private> sums: array<vec4f, TOKENS>;
# include "team_totals"

# if is_staged
var<workgroup> quads: array<{{ "vec4u" if is_packed else "vec4f" }}, STAGED_QUADS / VECTOR_QUADS>;
var<private> factors_of_tokens: vec4f;

// Only Vulkan has packed quads, and it writes no more of a vector than it is asked to.
#   if narrowing == "chunk"
#     include "chunk_input"
var<workgroup> steps: array<vec2f, STAGED_QUADS / QUADS * RUNS>;
var<private> first_batch: Batch;

fn source_row(token: u32) -> u32 { return input_row(token); }
fn put_step(token: u32, run: u32, step: vec2f) { steps[token * args.chunks * RUNS + run] = step; }

fn put_codes(token: u32, vector: u32, half: u32, codes: vec2u) {
    quads[token * VECTORS * args.stride + vector][2u * half] = codes.x;
    quads[token * VECTORS * args.stride + vector][2u * half + 1u] = codes.y;
}
#   else
#     include "input"
fn put_quad(at: u32, quad: vec4f) { quads[transposed(at) / VECTOR_QUADS]{{ "[at % 4u]" if is_packed }} = stored(quad); }
#   endif
# endif

alias Chunks = array<Chunk, 4>;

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

// A team's *steps* are the turns of one pass after another.
fn turns() -> u32 { return divide_up(args.chunks, LANES); }
fn first_slot_at(step: u32) -> u32 { return {{ "step / turns() * PASS_SLOTS + " if PASSES > 1 }}thread / LANES * 4u; }
fn chunk_at(step: u32) -> u32 { return {{ "step % turns()" if PASSES > 1 else "step" }} * LANES + thread % LANES; }

fn accumulate(chunks: Chunks, index: u32) {
    for (var run = 0u; run < RUNS; run++) {
        # for token in range(TOKENS)
        let input_{{ token }} = {{ token ~ "u" if is_staged else "input_row(" ~ token ~ "u)" }};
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
            #     if is_coded and narrowing != "chunk"
            total_{{ token }} += total_of({{ quad }});
            #     endif
            #   endfor
            # endfor
        }
        let scalings = transpose(mat4x2f({% for slot in range(4) %}scaling_of(chunks[{{ slot }}], run), {% endfor %}));
        let biases = scalings[1] {{ "+ 128.0 * scalings[0]" if is_centred }};
        let share = {{ "shares[pair_of(index)]" if route == "summed" else "1.0" }};
        # for token in range(TOKENS)
        #   if narrowing == "chunk"
        let step_{{ token }} = share * steps[(input_{{ token }} * args.chunks + index) * RUNS + run];
        #   else
        let step_{{ token }} = share * vec2f(1.0, f32(total_{{ token }}));
        #   endif
        #   if is_coded
        sums[{{ token }}] += biases * step_{{ token }}.y;
        #   endif
        sums[{{ token }}] += scalings[0] * step_{{ token }}.x * vec4f(dots_{{ token }});
        # endfor
    }
}

fn take(chunks: Chunks, step: u32) {
    if chunk_at(step) < args.chunks {
        accumulate(chunks, chunk_at(step));
    }
    # if PASSES > 1
    if (step + 1u) % turns() == 0u {
        hand_in(first_slot_at(step));
    }
    # endif
}

// What the product of a token and a slot is multiplied by, and then added to. `at` counts the slots of one token after another.
fn ending_at(at: u32) -> vec2f {
    let token = at / BLOCK;
    # if is_staged
    let pair = select(factors_of_tokens.xy, factors_of_tokens.zw, token >= 2u);
    let factor = select(pair.x, pair.y, token % 2u == 1u);
    # else
    let factor = factors_of_rows[input_row(token)];
    # endif
    return vec2f(factor, addend(output_row(token), at % BLOCK));
}

// Each segment has all of this to itself, since loads in a branch would be waited for where it ends.
# set paths = 1 if finish == "gate" else SEGMENTS
# for it in range(paths)
fn fetch_{{ it }}(step: u32) -> Chunks {
    let slot = first_slot_at(step);
    let chunk = min(chunk_at(step), args.chunks - 1u);
    # if route == "summed"
    let skipped = chosen[pair_of(chunk)] * args.count_0;
    let index = chunk % args.expert_chunks;
    # else
    let skipped = 0u;
    let index = chunk;
    # endif
    return Chunks(
        # for at in range(4)
        weights_{{ at % 2 if finish == "gate" else it }}_chunk(skipped + matrix_row(slot + {{ at }}u), index),
        # endfor
    );
}

// Returns the thread's first ending, which is fetched early so as not to be waited for.
fn multiply_{{ it }}() -> vec2f {
    # for step in range(STEPS_AT_ONCE or 1)
    var chunks_{{ step }} = fetch_{{ it }}({{ step }}u);
    # endfor
    # if route == "routing"
    if group == tile && tile % args.choices == 0u {
        store_routing(tile / args.choices);
    }
    # endif
    # if is_staged
    factors_of_tokens = {{ "narrow_rows(first_batch, 0u, BATCH * THREADS)" if narrowing == "chunk" else "vec4f(narrow_row(input_row(0u)))" }};
    # endif
    let ending = ending_at(min(thread * SLOTS_PER_COLUMN, TOKENS * BLOCK - 1u));
    # if is_staged
    workgroupBarrier();
    # endif
    # for step in range(STEPS_AT_ONCE)
    take(chunks_{{ step }}, {{ step }}u);
    # else
    // Written out, a layer's loops would overflow the instruction cache.
    for (var step = 0u; step < PASSES * turns(); step++) {
        let chunks = chunks_0;
        // With no branch around it, which would make the compiler wait for it.
        chunks_0 = fetch_{{ it }}(min(step + 1u, PASSES * turns() - 1u));
        take(chunks, step);
    }
    # endfor
    # if PASSES == 1
    hand_in(first_slot_at(0u));
    # endif
    return ending;
}
# endfor

fn run() {
    locate(BLOCK);
    # if is_staged and narrowing == "chunk"
    // Before the weights, or it would queue behind them.
    first_batch = batch_at(0u);
    # endif
    if !find_expert() {
        return;
    }
    var ending: vec2f;
    # for it in range(paths) | reverse
    {{ "if segment == " ~ it ~ "u" if it > 0 }} {
        ending = multiply_{{ it }}();
    } {{ "else" if it > 0 }}
    # endfor
    workgroupBarrier();
    for (var first = 0u; first < TOKENS * BLOCK; first += THREADS * SLOTS_PER_COLUMN) {
        let at = first + thread * SLOTS_PER_COLUMN;
        if at < TOKENS * BLOCK {
            if first > 0u {
                ending = ending_at(at);
            }
            let other = {{ "collected(at + 1u) * ending.x" if finish == "gate" else "ending.y" }};
            store(output_row(at / BLOCK), at % BLOCK, collected(at) * ending.x, other);
        }
    }
}
