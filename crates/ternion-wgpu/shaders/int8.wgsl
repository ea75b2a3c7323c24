// The scale that takes a row to 8-bit codes.

// 127 over the largest magnitude, correctly rounded. A GPU's division is not, which would move ties.
fn int8_gain(top_bits: u32) -> f32 {
    let bits = max(top_bits, bitcast<u32>(1e-5f));
    let mantissa = bits & 0x7fffffu | 0x800000u;
    var quotient = 0u;
    var remainder = 127u << 17u;
    for (var digit = 0u; digit < 4u; digit++) {
        quotient = (quotient << 7u) + (remainder << 7u) / mantissa;
        remainder = (remainder << 7u) % mantissa;
    }
    let rounded = bitcast<u32>(f32(quotient | min(remainder, 1u)));
    return from_bits(select(rounded + ((105u - (bits >> 23u)) << 23u), NAN_BITS, bits >= INFINITY_BITS));
}
