// Narrows each input row once, for the many workgroups that will multiply it.
# if narrowing == "chunk"
#   include "chunk_input"

// A row with no norm may be dealt out among several workgroups, its `args.parts`.
fn source_row(token: u32) -> u32 { return group / args.parts; }

fn put_codes(token: u32, vector: u32, half: u32, codes: vec2u) {
    quads[source_row(0u) * CHUNK_OCTETS * args.stride + 2u * vector + half] = codes;
}

fn put_step(token: u32, run: u32, step: vec2f) { steps[source_row(0u) * args.chunks * RUNS + run] = step; }

fn run() {
    let first = group % args.parts * BATCH * THREADS;
    let factors = narrow_rows(batch_at(first), first, args.parts * BATCH * THREADS);
    if thread == 0u && first == 0u {
        factors_of_rows[source_row(0u)] = factors.x;
    }
}
# else
#   include "input"

fn put_quad(at: u32, quad: vec4f) {
    quads[group * QUADS * args.stride + {{ "at" if quad_type == "vec2u" else "transposed(at)" }}] = stored(quad);
}

fn run() {
    let factor = narrow_row(group);
    if thread == 0u {
        factors_of_rows[group] = factor;
    }
}
# endif
