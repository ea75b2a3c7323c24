//! Codes of a few bits each, as the little-endian stream that an affine row has.

/// Writes the codes as one stream of bits. They are a multiple of eight.
pub fn write_stream(codes: &[u8], bits: usize, out: &mut [u8]) {
    fn write<const BITS: usize>(codes: &[u8], out: &mut [u8]) {
        for (&octet, out) in codes.as_chunks().0.iter().zip(out.as_chunks_mut::<BITS>().0) {
            // Neighbours close up, in twos, fours and eights.
            let mut word = u64::from_le_bytes(octet);
            for (codes, lower) in [(1, 0x00ff_00ff_00ff_00ff), (2, 0x0000_ffff_0000_ffff), (4, 0xffff_ffff)] {
                word = word & lower | (word & !lower) >> (codes * (8 - BITS));
            }
            out.copy_from_slice(&word.to_le_bytes()[..BITS]);
        }
    }
    match bits {
        1 => write::<1>(codes, out),
        2 => write::<2>(codes, out),
        3 => write::<3>(codes, out),
        4 => write::<4>(codes, out),
        5 => write::<5>(codes, out),
        6 => write::<6>(codes, out),
        _ => out.copy_from_slice(codes),
    }
}

/// The code at `index` in a stream, whose words are those that `word` gives.
#[inline(always)]
pub fn read_code(word: impl Fn(usize) -> u32, bits: usize, index: usize) -> u8 {
    let (first, shift) = (index * bits / 32, index * bits % 32);
    let rest = if shift + bits > 32 { word(first + 1) << (32 - shift) } else { 0 };
    ((word(first) >> shift | rest) & ((1 << bits) - 1)) as u8
}
