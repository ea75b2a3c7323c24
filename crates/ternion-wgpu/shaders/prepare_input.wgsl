// Narrows each input row once, for the many workgroups that will multiply it.
# include "input"

fn put_quad(at: u32, quad: vec4f) {
    quads[group * QUADS * args.stride + {{ "at" if quad_type == "vec2u" else "transposed(at)" }}] = stored(quad);
}

fn put_step(chunk: u32, step: f32) {
    # if narrowing == "chunk"
    steps[group * args.chunks + chunk] = step;
    # endif
}

fn run() {
    let factor = narrow_row(group);
    if thread == 0u {
        factors_of_rows[group] = factor;
    }
}
