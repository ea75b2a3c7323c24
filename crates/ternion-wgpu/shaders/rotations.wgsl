// Cosines and sines of large angles. A GPU's own are good only near zero, so the angle is reduced in integers.

// The high word of a product.
fn high_product(a: u32, b: u32) -> u32 {
    let low = (a & 0xffffu) * (b & 0xffffu);
    let first = (a >> 16u) * (b & 0xffffu) + (low >> 16u);
    let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
    return (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u);
}

// The 32 bits of 1 / 2π that follow bit `skip` of its fraction, which is at least -64.
fn inverse_turn_bits(skip: i32) -> u32 {
    var words = array(0u, 0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);
    let at = u32(skip + 64);
    return words[at / 32u] << (at % 32u) | words[at / 32u + 1u] >> 1u >> (31u - at % 32u);
}

// The magnitude of `angle` modulo a turn, in units of 2^-32 turns.
fn turns(angle: f32) -> u32 {
    let bits = magnitude_bits(angle);
    let exponent = max(i32(bits >> 23u) - 150, -64);
    let mantissa = bits & 0x7fffffu | 0x800000u;
    return mantissa * inverse_turn_bits(exponent) + high_product(mantissa, inverse_turn_bits(exponent + 32));
}

fn run() {
    let at = group * THREADS + thread;
    if at >= args.rows * args.width {
        return;
    }
    let row = at / args.width;
    var angle = 0.0;
    for (var axis = 0u; axis < args.axes; axis++) {
        angle += f32(positions[row * args.axes + axis]) * frequencies[axis * args.width + at % args.width];
    }
    let phase = turns(angle);
    let quarter = (phase + (1u << 29u)) >> 30u;
    let x = f32(bitcast<i32>(phase - (quarter << 30u))) * (6.283185307179586 / 4294967296.0);
    let square = x * x;
    let sine = x * (1.0 - square / 6.0 * (1.0 - square / 20.0 * (1.0 - square / 42.0 * (1.0 - square / 72.0))));
    let cosine = 1.0 - square / 2.0 * (1.0 - square / 12.0 * (1.0 - square / 30.0 * (1.0 - square / 56.0)));
    var pair = select(vec2f(cosine, sine), vec2f(-sine, cosine), quarter % 2u == 1u);
    pair *= select(args.magnitude, -args.magnitude, quarter >= 2u);
    out[at + row * args.width] = pair.x;
    out[at + (row + 1u) * args.width] = select(pair.y, -pair.y, angle < 0.0);
}
