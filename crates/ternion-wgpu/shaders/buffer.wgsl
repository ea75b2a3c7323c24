{# One binding, and the functions that its view gives it. #}
# set is_float = element in ["f32", "f16", "bf16", "i8"]
# set is_native = element == "f16" and half or element == "bf16" and short
# set is_shared_word = kind == "numbers" and element in ["f16", "bf16", "i8"] and not is_native
# set stored = "atomic<u32>" if is_shared_word else "u16" if element == "bf16" else element
@group(0) @binding({{ binding }})
var<storage, {{ "read" if kind == "weights" and not pins_loads else "read_write" }}> {{ name }}: array<{{ stored }}>;

# if kind == "quads"
// Four elements from `column` on, of the row of `width` at `start`. Those past its end are zero.
fn {{ name }}_quad(start: u32, column: u32, width: u32) -> vec4f {
    return select(vec4f(), {{ name }}[(start + min(column, width - 4u)) / 4u], column < width);
}
# elif kind == "numbers" and is_float
#   set bits = 8 if element == "i8" else 16
fn {{ name }}_at(at: u32) -> f32 {
    # if is_shared_word
    let word = atomicLoad(&{{ name }}[at / {{ 32 // bits }}u]) >> (at * {{ bits }}u % 32u);
    return {{ element }}_from_bits(word);
    # elif element == "bf16"
    return bf16_from_bits(u32({{ name }}[at]));
    # else
    return f32({{ name }}[at]);
    # endif
}

fn {{ name }}_set(at: u32, value: f32) {
    # if is_shared_word
    // Other threads write the rest of the word.
    let shift = at * {{ bits }}u % 32u;
    atomicAnd(&{{ name }}[at / {{ 32 // bits }}u], ~({{ 2 ** bits - 1 }}u << shift));
    atomicOr(&{{ name }}[at / {{ 32 // bits }}u], {{ element }}_bits(value) << shift);
    # elif element == "bf16"
    {{ name }}[at] = u16(bf16_bits(value));
    # else
    {{ name }}[at] = {{ element }}(value);
    # endif
}

fn {{ name }}_quad(start: u32, column: u32, width: u32) -> vec4f {
    let columns = column + vec4u(0u, 1u, 2u, 3u);
    let at = start + min(columns, vec4u(width - 1u));
    let quad = vec4f({{ name }}_at(at.x), {{ name }}_at(at.y), {{ name }}_at(at.z), {{ name }}_at(at.w));
    return select(vec4f(), quad, columns < vec4u(width));
}
# endif
