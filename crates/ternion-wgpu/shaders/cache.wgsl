// Where positions lie in the paged cache, and how its numbers are read. A slot holds one head of one position.
// If `quantized`, an element is an int8 code, which stands for code / 128 times the f16 scale of its group.

// For the sequence that `token` is in. The positions of its `selected` groups are counted as if they had no gaps.
fn slot_of(token: u32, head: u32, counted: u32) -> u32 {
    # if selected
    let size = args.selected_size;
    let position = selected[token * (args.kept + 1u) + counted / size] * size + counted % size;
    # else
    let position = counted;
    # endif
    let block = tables[table_starts[token] + position / BLOCK_TOKENS];
    return (block * args.key_heads + head) * BLOCK_TOKENS + position % BLOCK_TOKENS;
}

# if quantized
fn scale_index(slot: u32, head_dim: u32, at: u32) -> u32 { return slot * divide_up(head_dim, GROUP) + at / GROUP; }

// Of a group with these `magnitude_bits`. It is exact in `f16`.
fn scale_for(largest_bits: u32) -> f32 {
    let largest = from_bits(largest_bits);
    let bits = bitcast<u32>(clamp(largest * (128.0 / 127.0), from_bits(LEAST_SCALE_BITS), LARGEST_F16));
    // It is rounded in integers, since a driver may leave out a conversion to `f16` and back.
    let rounded = (bits + 0xfffu + ((bits >> 13u) & 1u)) & ~0x1fffu;
    return select(from_bits(rounded), nan(), is_nan(largest));
}

fn code_of(value: f32, scale: f32) -> f32 { return round(clamp(value * 128.0 / scale, -127.0, 127.0)); }
# endif

# if in_octets
// Eight elements as they are stored: four words of `f16`, or two of codes and then the bits of their scale.
#   for name in ["keys", "values"]
fn {{ name }}_octet(slot: u32, octet: u32) -> vec4u {
    let stored = {{ name }}[slot * (args.head_dim / 8u) + octet];
    # if quantized
    return vec4u(stored, bitcast<u32>({{ name }}_scales_at(scale_index(slot, args.head_dim, 8u * octet))), 0u);
    # else
    return stored;
    # endif
}
#   endfor

// The first four numbers of an octet, or the last four.
fn quad_of(octet: vec4u, is_second: bool) -> vec4f {
    # if quantized
    let codes = bitcast<vec4i>(vec4u(select(octet.x, octet.y, is_second)) << vec4u(24u, 16u, 8u, 0u)) >> vec4u(24u);
    return vec4f(codes) * (from_bits(octet.z) / 128.0);
    # else
    return f16_quad(select(octet.xy, octet.zw, is_second));
    # endif
}

fn f16_octet(octet: vec4u) -> vec4u {
    return {{ "vec4u(f16_words(quad_of(octet, false)), f16_words(quad_of(octet, true)))" if quantized else "octet" }};
}
# endif

# if attends
// Below any score, and finite, so that a difference of two is never NaN.
const NO_SCORE = -1e37;

// The first position that `position` attends to.
fn window_start(position: u32) -> u32 {
    return position + 1u - min(position + 1u, args.window);
}

// One more than the last position that `token` attends to.
fn window_end(token: u32) -> u32 {
    # if horizons
    return positions[token] + min(horizons[token] - positions[token] + 1u, args.window);
    # elif selected
    return min(positions[token] + 1u, args.kept * args.selected_size + (positions[token] + 1u) % args.selected_size);
    # else
    return positions[token] + 1u;
    # endif
}

// Which of `others` lie from `seen.x` up to `seen.y`. An earlier position wraps around to a great distance.
fn sees(seen: vec2u, others: vec4u) -> vec4<bool> {
    return others - seen.x < vec4u(seen.y - seen.x);
}

fn capped(scores: vec4f) -> vec4f {
    # if soft_cap
    let x = scores / args.soft_cap;
    return args.soft_cap * vec4f(exact_tanh(x.x), exact_tanh(x.y), exact_tanh(x.z), exact_tanh(x.w));
    # else
    return scores;
    # endif
}

// What one head of `token` adds to the score of the position `other`.
fn bias_at(token: u32, head: u32, other: u32) -> f32 {
    # if relative_bias
    let entry = min(max(other + args.bias_own, positions[token]) - positions[token], args.bias_entries - 1u);
    return relative_bias[token * args.bias_stride + head * args.bias_entries + entry];
    # else
    return 0.0;
    # endif
}

fn biases_at(token: u32, heads: vec4u, others: vec4u) -> vec4f {
    return vec4f({% for at in "xyzw" %}bias_at(token, heads.{{ at }}, others.{{ at }}), {% endfor %});
}

// The mass of a softmax whose shares are relative to `top`, once the head's sink has joined it.
fn with_sink(mass: f32, top: f32, head: u32) -> f32 {
    return mass {{ "+ exp(min(sinks[head] - top, 80.0))" if sinks }};
}
# endif
