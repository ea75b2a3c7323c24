// Cooperative matrices of `f16`, and `stage`: the includer's array that they are loaded from. Places in it are counted
// in quads or in octets of elements.
//
// Matrices move in pieces of 16 bytes, and WGSL cannot ask for that alignment. So all workgroup variables of such a
// shader have sizes that are multiples of it.

alias Left = coop_mat{{ SIDE }}x{{ SIDE }}<f16, A>;
alias Right = coop_mat{{ SIDE }}x{{ SIDE }}<f16, B>;
alias Sums = coop_mat{{ SIDE }}x{{ SIDE }}<f32, C>;

// Metal loads matrices only from arrays of scalars.
alias Staged = {{ "f16" if is_metal else "vec4h" }};
// How many of those make an octet.
const SPREAD = {{ 8 if is_metal else 2 }}u;

fn put_quad(quad: u32, words: vec2u) {
    let halves = bitcast<vec4h>(words);
    # if is_metal
    #   for at in range(4)
    stage[4u * quad + {{ at }}u] = halves[{{ at }}];
    #   endfor
    # else
    stage[quad] = halves;
    # endif
}

fn put_octet(octet: u32, words: vec4u) {
    put_quad(2u * octet, words.xy);
    put_quad(2u * octet + 1u, words.zw);
}

// Both have the elements that are summed over side by side.
fn left_at(octet: u32, pitch: u32) -> Left { return coopLoadT<Left>(&stage[octet * SPREAD], pitch * SPREAD); }
fn right_at(octet: u32, pitch: u32) -> Right { return coopLoad<Right>(&stage[octet * SPREAD], pitch * SPREAD); }

fn multiply_add(left: Left, right: Right, sums: Sums) -> Sums { return coopMultiplyAdd(left, right, sums); }
