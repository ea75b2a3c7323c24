//! The blocks of IQ1, IQ2 and IQ3, rearranged as the spans of a [`Lattice`]. No weight changes.

use std::array::from_fn;

use ternion_plan::{Lattice, LatticeUnit};

/// Writes the words and the records of a block's two spans.
pub fn rearrange(lattice: Lattice, block: &[u8], words: &mut [u8], records: &mut [u8]) {
    // IQ1_M has a nibble of its scale at the top of each of its last four halves.
    let scattered = |low: usize| block[low] >> 4 | block[low + 2] & 0xf0;
    let scale = if lattice == Lattice::Iq1M { [scattered(49), scattered(53)] } else { [block[0], block[1]] };
    let spans = words.chunks_mut(words.len() / 2).zip(records.chunks_mut(records.len() / 2));
    for (span, (words, record)) in spans.enumerate() {
        lattice.write_span(scale, &from_fn(|at| unit(lattice, block, 4 * span + at)), words, record);
    }
}

/// One of the block's eight.
fn unit(lattice: Lattice, block: &[u8], unit: usize) -> LatticeUnit {
    let half = |at: usize| u32::from(u16::from_le_bytes([block[at], block[at + 1]]));
    let word = |at: usize| half(at) | half(at + 2) << 16;
    let nibbles = |byte: u8| [byte & 15, byte >> 4];
    // The low bytes lie in a row, and each index has `bits` more in `high`, every `pitch` bits.
    let indices = |start: usize, high: u32, bits: usize, pitch: usize| {
        from_fn(|at| {
            if at < 32 / lattice.width() {
                u16::from(block[start + at]) | ((high >> (at * pitch) & ((1 << bits) - 1)) << 8) as u16
            } else {
                0
            }
        })
    };
    // Seven signs for each eight columns, and then a factor.
    let with_packed_signs = |indices, word: u32| {
        let signs = u32::from_le_bytes(from_fn(|at| with_parity(word >> (7 * at))));
        LatticeUnit { indices, signs, factors: [(word >> 28) as u8, 0] }
    };
    match lattice {
        Lattice::Iq1S => {
            let rest = half(34 + 2 * unit);
            LatticeUnit {
                indices: indices(2 + 4 * unit, rest, 3, 3),
                signs: 15 * (rest >> 15),
                factors: [(rest >> 12 & 7) as u8, 0],
            }
        }
        Lattice::Iq1M => {
            let (rest, factors) = (half(32 + 2 * unit), half(48 + unit / 2 * 2) >> (unit % 2 * 6));
            let signs = (0..4).map(|at| (rest >> (4 * at + 3) & 1) << at).sum();
            LatticeUnit {
                indices: indices(4 * unit, rest, 3, 4),
                signs,
                factors: [factors as u8 & 7, (factors >> 3) as u8 & 7],
            }
        }
        Lattice::Iq2Xxs => with_packed_signs(indices(2 + 8 * unit, 0, 0, 0), word(6 + 8 * unit)),
        Lattice::Iq2Xs => {
            let point = |at: usize| half(2 + 8 * unit + 2 * (at % 4));
            let signs = u32::from_le_bytes(from_fn(|at| with_parity(point(at) >> 9)));
            LatticeUnit { indices: from_fn(|at| point(at) as u16 & 511), signs, factors: nibbles(block[66 + unit]) }
        }
        Lattice::Iq2S => LatticeUnit {
            indices: indices(2 + 4 * unit, block[66 + unit].into(), 2, 2),
            signs: word(34 + 4 * unit),
            factors: nibbles(block[74 + unit]),
        },
        Lattice::Iq3Xxs => with_packed_signs(indices(2 + 8 * unit, 0, 0, 0), word(66 + 4 * unit)),
        Lattice::Iq3S => LatticeUnit {
            indices: indices(2 + 8 * unit, block[66 + unit].into(), 1, 1),
            signs: word(74 + 4 * unit),
            factors: [nibbles(block[106 + unit / 2])[unit % 2], 0],
        },
    }
}

/// The lowest seven of `signs`, and an eighth that makes an even number of them minus.
fn with_parity(signs: u32) -> u8 {
    let seven = signs as u8 & 0x7f;
    seven | (seven.count_ones() as u8 & 1) << 7
}
