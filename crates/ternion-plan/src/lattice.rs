//! GGUF's IQ1, IQ2 and IQ3 types, in which four or eight weights are one *point* of a listed lattice. They share one layout here.
//!
//! A *unit* of 32 columns has a word or two with the low byte of each point's index, and then a word of signs, in which column
//! `4q + b` has bit `q` of byte `b`. IQ1 has no such word: each of its points has one sign, that of a small shift.
//!
//! A *span* of four units has a *record*: an f16 scale, and a nibble for each unit, and then up to three words with a byte for each.
//! In that order they make a unit's *extras*. From the lowest bit, those are its first factor, the rest of each index, any second
//! factor, and IQ1's four signs. A group's scale is the span's, times `2 * factor + 1`, times [`Lattice::step`].

use std::array::from_fn;
use std::fmt;
use std::sync::LazyLock;

/// One of the types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is the GGUF type of its name")]
pub enum Lattice {
    Iq1S,
    Iq1M,
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq3Xxs,
    Iq3S,
}

/// All that a unit holds, as far as its type has these.
#[derive(Clone, Copy, Default)]
pub struct LatticeUnit {
    /// Those of its points.
    pub indices: [u16; 8],
    /// A bit for each column, or in IQ1 for each point. One that is set means minus.
    pub signs: u32,
    /// For each group.
    pub factors: [u8; 2],
}

impl Lattice {
    /// Every type, in order.
    pub const ALL: [Self; 7] =
        [Self::Iq1S, Self::Iq1M, Self::Iq2Xxs, Self::Iq2Xs, Self::Iq2S, Self::Iq3Xxs, Self::Iq3S];
    /// The columns under one record.
    pub const SPAN: usize = 128;

    /// The words of a unit.
    #[inline]
    pub const fn words(self) -> usize {
        match self {
            Self::Iq1S | Self::Iq1M => 1,
            Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S => 2,
            Self::Iq3Xxs | Self::Iq3S => 3,
        }
    }

    /// Whether each column has a sign of its own.
    #[inline]
    pub const fn has_signs(self) -> bool {
        self.words() > 1
    }

    /// The coordinates of a point.
    #[inline]
    pub const fn width(self) -> usize {
        if self.words() == 3 { 4 } else { 8 }
    }

    /// The bits of an index beyond its byte.
    #[inline]
    pub const fn high_bits(self) -> usize {
        match self {
            Self::Iq2Xxs | Self::Iq3Xxs => 0,
            Self::Iq2Xs | Self::Iq3S => 1,
            Self::Iq2S => 2,
            Self::Iq1S | Self::Iq1M => 3,
        }
    }

    /// The columns that share a factor.
    #[inline]
    pub const fn group(self) -> usize {
        if matches!(self, Self::Iq1M | Self::Iq2Xs | Self::Iq2S) { 16 } else { 32 }
    }

    /// The bit of the extras at which a group's factor starts. IQ1's signs lie where one more group's would.
    #[inline]
    pub const fn factor_place(self, group: usize) -> usize {
        if group == 0 { 0 } else { 32 / self.width() * self.high_bits() + 4 * group }
    }

    /// That of IQ1's signs, or else the end of the extras.
    #[inline]
    pub const fn signs_place(self) -> usize {
        self.factor_place(32 / self.group())
    }

    /// The words of a record.
    #[inline]
    pub const fn record_words(self) -> usize {
        1 + (self.signs_place() - if self.has_signs() { 4 } else { 0 }).div_ceil(8)
    }

    /// What makes the values whole numbers.
    #[inline]
    pub const fn step(self) -> f32 {
        match self {
            Self::Iq3S => 1.0,
            Self::Iq3Xxs => 0.25,
            Self::Iq1S | Self::Iq1M | Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S => 0.125,
        }
    }

    /// What a coordinate stands for, by its rank, plus eight for a minus.
    #[inline]
    pub const fn values(self) -> [i8; 16] {
        match self {
            Self::Iq1S | Self::Iq1M => [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0],
            Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S => [8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0],
            Self::Iq3Xxs => [4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62],
            Self::Iq3S => [1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15],
        }
    }

    /// The ranks of the coordinates of every point in turn.
    pub fn ranks(self) -> &'static [u8] {
        const IQ1: &str = include_str!("../lattices/iq1.txt");
        const FILES: [&str; 7] = [
            IQ1,
            IQ1,
            include_str!("../lattices/iq2_xxs.txt"),
            include_str!("../lattices/iq2_xs.txt"),
            include_str!("../lattices/iq2_s.txt"),
            include_str!("../lattices/iq3_xxs.txt"),
            include_str!("../lattices/iq3_s.txt"),
        ];
        static RANKS: LazyLock<[Vec<u8>; 7]> = LazyLock::new(|| {
            FILES.map(|file| file.bytes().filter(u8::is_ascii_digit).map(|digit| digit - b'0').collect())
        });
        &RANKS[self as usize]
    }

    /// Writes a span's words and its record. `scale` is the bytes of an f16.
    pub fn write_span(self, scale: [u8; 2], units: &[LatticeUnit; 4], words: &mut [u8], record: &mut [u8]) {
        let points = 32 / self.width();
        record.fill(0);
        record[..2].copy_from_slice(&scale);
        for (at, (unit, words)) in units.iter().zip(words.chunks_mut(4 * self.words())).enumerate() {
            let mut extras = 0;
            for (point, &index) in unit.indices[..points].iter().enumerate() {
                words[point] = index as u8;
                extras |= u32::from(index >> 8) << (4 + point * self.high_bits());
            }
            for group in 0..32 / self.group() {
                extras |= u32::from(unit.factors[group]) << self.factor_place(group);
            }
            if self.has_signs() {
                // The product puts each bit of a nibble at the bottom of a byte.
                let of_quad = |quad: u32| (((unit.signs >> (4 * quad) & 15) * 0x0020_4081) & 0x0101_0101) << quad;
                words[points..].copy_from_slice(&(0..8).map(of_quad).sum::<u32>().to_le_bytes());
            } else {
                extras |= unit.signs << self.signs_place();
            }
            record[2 + at / 2] |= (extras as u8 & 15) << (at % 2 * 4);
            (1..self.record_words()).for_each(|word| record[4 * word + at] = (extras >> (8 * word - 4)) as u8);
        }
    }

    /// The weights of the unit that is at `place` in its span.
    pub fn weights(self, words: &[u8], record: &[u8], place: usize) -> [f32; 32] {
        let bytes = record.chunks(4).skip(1).map(|word| u32::from(word[place]));
        let extras = bytes.rev().fold(0, |extras, byte| extras << 8 | byte) << 4
            | u32::from(record[2 + place / 2] >> (place % 2 * 4) & 15);
        let field = |place: usize, bits: usize| extras as usize >> place & ((1 << bits) - 1);
        let scale = half::f16::from_le_bytes([record[0], record[1]]).to_f32() * self.step();
        let (width, ranks) = (self.width(), self.ranks());
        from_fn(|col| {
            let point = col / width;
            let index = usize::from(words[point]) | field(4 + point * self.high_bits(), self.high_bits()) << 8;
            let sign = match self.has_signs() {
                true => usize::from(words[32 / width + col % 4] >> (col / 4) & 1),
                false => field(self.signs_place() + point, 1),
            };
            let factor = 2 * field(self.factor_place(col / self.group()), 4) + 1;
            scale * factor as f32 * f32::from(self.values()[usize::from(ranks[index * width + col % width]) + 8 * sign])
        })
    }
}

impl fmt::Display for Lattice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"][*self as usize])
    }
}
