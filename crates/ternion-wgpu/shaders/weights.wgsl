// Packed matrices (see `packing.rs`), read a chunk at a time: the `4 * QUADS` columns that one thread takes.

struct Chunk {
    // The codes' low plane, or dense numbers. `more` has the rest of either.
    words: vec4u,
    more: vec4u,
    // A scale, a bias, and any factors. With a lattice, the record's first word and the unit's extras.
    scaling: vec2u,
}

# for name, kind, _ in buffers if kind == "weights"
fn {{ name }}_word(start: u32, at: u32) -> u32 { return {{ name }}[start + at / 4u][at % 4u]; }

fn {{ name }}_chunk(row: u32, index: u32) -> Chunk {
    let start = row * args.row_vectors;
    var chunk: Chunk;
    # if layout == "f32" or layout == "affine" and BITS == 8
    chunk.words = {{ name }}[start + 2u * index];
    chunk.more = {{ name }}[start + 2u * index + 1u];
    # elif layout != "affine"
    chunk.words = {{ name }}[start + index];
    # else
    let four = start + index / 4u * BITS;
    #   if LOW_BITS == 4
    chunk.words = {{ name }}[four + index % 4u];
    #   else
    #     for word in range(LOW_BITS)
    chunk.words[{{ word }}] = {{ name }}_word(four, index % 4u * LOW_BITS + {{ word }}u);
    #     endfor
    #   endif
    #   for word in range(BITS - LOW_BITS)
    chunk.more[{{ word }}] = {{ name }}_word(four + LOW_BITS, index % 4u * (BITS - LOW_BITS) + {{ word }}u);
    #   endfor
    # endif
    # if layout == "affine"
    let scaling = index / SCALING_CHUNKS * SCALING_WORDS;
    chunk.scaling.x = {{ name }}_word(start + args.code_vectors, scaling);
    #   if lattice
    chunk.scaling.y = chunk.scaling.x >> (16u + index % 4u * 4u) & 15u;
    #     for word in range(1, SCALING_WORDS)
    let word_{{ word }} = {{ name }}_word(start + args.code_vectors, scaling + {{ word }}u);
    chunk.scaling.y |= (word_{{ word }} >> (index % 4u * 8u) & 255u) << {{ 8 * word - 4 }}u;
    #     endfor
    #   elif factors == "two_scales"
    chunk.scaling.x = chunk.scaling.x >> (index % 2u * 16u);
    #   elif factors == "signed_by_unit"
    chunk.scaling.y = {{ name }}_word(start + args.code_vectors, scaling + 1u) >> (index % 4u * 8u);
    #   elif factors in ["bytes", "nibbles", "signed", "floats"]
    let factors = scaling + 1u + index % SCALING_CHUNKS / 2u;
    chunk.scaling.y = {{ name }}_word(start + args.code_vectors, factors) >> (index % 2u * 16u);
    #   elif SCALING_WORDS == 2
    chunk.scaling.y = {{ name }}_word(start + args.code_vectors, scaling + 1u);
    #   endif
    # elif layout == "fp8"
    chunk.scaling.x = {{ name }}_word(start + args.code_vectors, {{ "index / 8u" if is_blocked else "0u" }});
    # endif
    return chunk;
}
# endfor

# if is_coded
const LOW_BYTES = 0x01010101u;

fn plane_quad(words: vec4u, bits: u32, quad: u32) -> u32 {
    return words[quad * bits / 8u] >> (quad * bits % 8u) & ((1u << bits) - 1u) * LOW_BYTES;
}

#   if table
// Each byte's entry, chosen bit by bit, since WGSL cannot permute bytes.
fn looked_up(codes: u32) -> u32 {
    # for entry in table
    let entry_0_{{ loop.index0 }} = {{ entry }}u * LOW_BYTES;
    # endfor
    # for bit in range(4)
    let mask_{{ bit }} = (codes >> {{ bit }}u & LOW_BYTES) * 255u;
    #   for at in range(8 // 2 ** bit)
    let entry_{{ bit + 1 }}_{{ at }} =
        entry_{{ bit }}_{{ 2 * at }} & ~mask_{{ bit }} | entry_{{ bit }}_{{ 2 * at + 1 }} & mask_{{ bit }};
    #   endfor
    # endfor
    return entry_4_0;
}
#   endif

// Four codes, a byte each.
fn code_bytes(chunk: Chunk, quad: u32) -> u32 {
    # if layout == "ternary"
    return plane_quad(chunk.words, 2u, quad);
    # elif lattice
    // See `lattice.rs` for the layout. The bytes of `points` are 128 more than their values, and a sign mirrors them in that.
    let point = quad / POINT_QUADS;
    let high = chunk.scaling.y >> (4u + point * INDEX_BITS) & ((1u << INDEX_BITS) - 1u);
    let index = (chunk.words[point / 4u] >> (point % 4u * 8u) & 255u) | high << 8u;
    let bytes = points[index * POINT_QUADS + quad % POINT_QUADS];
    #   if BITS == 1
    return bytes - (chunk.scaling.y >> (SIGNS_PLACE + point) & 1u) * 0x02020202u;
    #   else
    let signs = {{ "chunk.more.x" if BITS == 3 else "chunk.words.y" }} >> quad & LOW_BYTES;
    return (bytes ^ signs * 255u) + signs;
    #   endif
    # elif BITS == 8
    return select(chunk.words, chunk.more, quad >= 4u)[quad % 4u];
    # elif table
    return looked_up(plane_quad(chunk.words, LOW_BITS, quad));
    # elif BITS > LOW_BITS
    return plane_quad(chunk.words, LOW_BITS, quad) | plane_quad(chunk.more, BITS - LOW_BITS, quad) << LOW_BITS;
    # else
    return plane_quad(chunk.words, LOW_BITS, quad);
    # endif
}
# endif

// Four codes, or dense weights.
fn code_quad(chunk: Chunk, quad: u32) -> vec4f {
    # if layout == "f32"
    return bitcast<vec4f>(select(chunk.words, chunk.more, quad == 1u));
    # elif layout == "f16"
    return f16_quad(select(chunk.words.xy, chunk.words.zw, quad == 1u));
    # elif layout == "bf16"
    let pairs = select(chunk.words.xy, chunk.words.zw, quad == 1u);
    return bitcast<vec4f>(vec4u(pairs.x << 16u, pairs.x & 0xffff0000u, pairs.y << 16u, pairs.y & 0xffff0000u));
    # elif layout == "fp8"
    // In the places of an f16's bits, a code is 256 times too small, which `scaling_of` makes up for.
    let spread = vec2u(chunk.words[quad] << 8u, chunk.words[quad]);
    return f16_quad(spread & vec2u(0x80008000u) | spread >> vec2u(1u) & vec2u(0x3f803f80u)).xzyw;
    # else
    return vec4f(unpack4xU8(code_bytes(chunk, quad)));
    # endif
}

// The scale and the bias of the codes in one of a chunk's `RUNS`.
fn scaling_of(chunk: Chunk, run: u32) -> vec2f {
    # if layout == "ternary"
    return vec2f(1.0, -1.0);
    # elif layout == "fp8"
    return vec2f(256.0 * from_bits(chunk.scaling.x), 0.0);
    # elif layout != "affine"
    return vec2f(1.0, 0.0);
    # elif lattice
    let factor = 2u * (chunk.scaling.y >> (run * SECOND_FACTOR_PLACE) & 15u) + 1u;
    return unpack2x16float(chunk.scaling.x).x * f32(factor) / f32(STEPS_IN_ONE) * vec2f(1.0, -128.0);
    # elif factors == "floats"
    // In the places of an f16's bits, an E4M3 number is 256 times too small.
    let factor = 256.0 * unpack2x16float((chunk.scaling.y >> (8u * run) & 255u) << 7u).x;
    return from_bits(chunk.scaling.x) * factor * vec2f(1.0, -{{ table[0] }}.0);
    # elif factors == "two_scales"
    return {{ scales }}_from_bits(chunk.scaling.x) * vec2f(1.0, -{{ table[0] if table else 2 ** (BITS - 1) }}.0);
    # elif factors == "signed_by_unit"
    return from_bits(chunk.scaling.x) * i8_from_bits(chunk.scaling.y) * vec2f(1.0, -128.0);
    # elif factors == "about_one"
    return from_bits(chunk.scaling.x) * vec2f(1.0, -1.0);
    # else
    let word = chunk.scaling.x;
    #   if scales == "f32"
    let pair = bitcast<vec2f>(chunk.scaling);
    #   elif scales == "f16"
    let pair = unpack2x16float(word);
    #   else
    let pair = bitcast<vec2f>(vec2u(word << 16u, word & 0xffff0000u));
    #   endif
    let factors = chunk.scaling.y >> (8u * run);
    #   if factors == "bytes"
    return pair * vec2f(vec2u(factors, factors >> 8u) & vec2u(255u));
    #   elif factors == "nibbles"
    return pair * vec2f(vec2u(factors, factors >> 4u) & vec2u(15u));
    #   elif factors == "signed"
    return pair * i8_from_bits(factors);
    #   elif factors == "zero_point"
    return pair * vec2f(1.0, pair.x);
    #   else
    return pair;
    #   endif
    # endif
}

// Four weights, before the matrix's multiplier.
fn weight_quad(chunk: Chunk, quad: u32) -> vec4f {
    let scaling = scaling_of(chunk, quad * RUNS / QUADS);
    return code_quad(chunk, quad) * scaling.x {{ "+ scaling.y" if is_coded }};
}
