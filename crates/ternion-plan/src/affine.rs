//! The formats of grouped codes, onto which every quantized weight but a ternary one maps.
//!
//! A row is its codes, as one little-endian stream of bits, then its scales, its biases, and any factors. The formats that are
//! *symmetric* about zero have no biases, and in place of those three a *record* of a few words for each span.

use std::fmt;

use crate::{DType, Fp8, Lattice};

/// A format in which a weight is `scale * code + bias`, with a scale and a bias for each group of columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Affine {
    /// In a code: one of [`Self::BITS`].
    pub bits: usize,
    /// The columns that share a scale and a bias.
    pub group: usize,
    /// The float type of the stored scales and biases.
    pub scales: DType,
    /// What comes between the stored numbers and the formula.
    pub form: Form,
}

/// How an [`Affine`] format departs from its formula.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// It does not.
    Plain,
    /// A code stands for its entry in a table.
    Tabled(Table),
    /// A scale and a bias are stored for every [`Affine::BLOCK`] columns, and each group multiplies them by its factors.
    Nested(Factors),
    /// The codes are those of [`Table::Fp4`]. A record is an f32 scale, and then four E4M3 factors that are neither negative nor NaN.
    Nvfp4,
    /// Several columns share a code.
    Lattice(Lattice),
}

/// What the 16 codes of four bits stand for. Entries are raised by that of zero, which the bias takes off again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    /// GGUF's IQ4 levels, which lie closer together near zero.
    NonLinear,
    /// Twice the E2M1 floats of MXFP4.
    Fp4,
}

/// The whole numbers of a [`Form::Nested`] group. Every 32 columns have two bytes of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factors {
    /// A group of 32 has a byte for its scale, and then one for its bias.
    Bytes,
    /// A group of 16 has one signed byte for both.
    Signed,
    /// A group of 16 has its scale's in the low half of a byte, and its bias's in the high half.
    Nibbles,
}

impl Table {
    /// The entry that a weight of zero would have.
    pub const fn zero(self) -> u8 {
        match self {
            Self::NonLinear => 128,
            Self::Fp4 => 12,
        }
    }

    /// By code.
    #[inline]
    pub const fn entries(self) -> [u8; 16] {
        match self {
            Self::NonLinear => [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241],
            Self::Fp4 => [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0],
        }
    }
}

impl Factors {
    /// The columns that share them.
    #[inline]
    pub const fn group(self) -> usize {
        match self {
            Self::Bytes => 32,
            Self::Signed | Self::Nibbles => 16,
        }
    }

    /// Those of the scale and of the bias of group `index`, in a row's or a block's `bytes`.
    pub fn of(self, bytes: &[u8], index: usize) -> [i16; 2] {
        match self {
            Self::Bytes => [bytes[2 * index].into(), bytes[2 * index + 1].into()],
            Self::Signed => [(bytes[index] as i8).into(); 2],
            Self::Nibbles => [(bytes[index] & 15).into(), (bytes[index] >> 4).into()],
        }
    }
}

impl Affine {
    /// The widths that a code may have.
    pub const BITS: [usize; 7] = [1, 2, 3, 4, 5, 6, 8];
    /// The sizes that a plain group may have.
    pub const GROUPS: [usize; 3] = [32, 64, 128];
    /// The columns under one stored scale of a nested format.
    pub const BLOCK: usize = 256;
    /// NVIDIA's four-bit floats.
    pub const NVFP4: Self = Self { bits: 4, group: 16, scales: DType::F32, form: Form::Nvfp4 };
    /// All the formats that are not plain.
    pub const SPECIAL: [Self; 15] = [
        Self::nested(2),
        Self::nested(3),
        Self::nested(4),
        Self::nested(5),
        Self::nested(6),
        Self::tabled(Table::NonLinear),
        Self::tabled(Table::Fp4),
        Self::NVFP4,
        Self::lattice(Lattice::Iq1S),
        Self::lattice(Lattice::Iq1M),
        Self::lattice(Lattice::Iq2Xxs),
        Self::lattice(Lattice::Iq2Xs),
        Self::lattice(Lattice::Iq2S),
        Self::lattice(Lattice::Iq3Xxs),
        Self::lattice(Lattice::Iq3S),
    ];

    /// The format with a stored scale and bias for each group.
    #[inline]
    pub const fn plain(bits: usize, group: usize, scales: DType) -> Self {
        Self { bits, group, scales, form: Form::Plain }
    }

    /// The nested format of two to six bits.
    #[inline]
    pub const fn nested(bits: usize) -> Self {
        let factors = match bits {
            2 => Factors::Nibbles,
            4 | 5 => Factors::Bytes,
            _ => Factors::Signed,
        };
        Self { bits, group: factors.group(), scales: DType::F16, form: Form::Nested(factors) }
    }

    /// The format with this table. MXFP4's scales are powers of two, over the range of bf16.
    #[inline]
    pub const fn tabled(table: Table) -> Self {
        let scales = if matches!(table, Table::Fp4) { DType::BF16 } else { DType::F16 };
        Self { bits: 4, group: 32, scales, form: Form::Tabled(table) }
    }

    /// The format with this lattice.
    #[inline]
    pub const fn lattice(lattice: Lattice) -> Self {
        Self { bits: lattice.words(), group: lattice.group(), scales: DType::F16, form: Form::Lattice(lattice) }
    }

    /// Whether this is a known format, and rows of `cols` can have it.
    pub fn fits(self, cols: usize) -> bool {
        let Self { bits, group, scales, form } = self;
        let is_plain = Self::BITS.contains(&bits) && Self::GROUPS.contains(&group) && DType::FLOATS.contains(&scales);
        (form == Form::Plain && is_plain || Self::SPECIAL.contains(&self)) && cols.is_multiple_of(self.span())
    }

    /// The factors, if it is nested.
    #[inline]
    pub const fn factors(self) -> Option<Factors> {
        if let Form::Nested(factors) = self.form { Some(factors) } else { None }
    }

    /// The table, if it has one.
    pub const fn table(self) -> Option<Table> {
        match self.form {
            Form::Tabled(table) => Some(table),
            Form::Nvfp4 => Some(Table::Fp4),
            Form::Plain | Form::Nested(_) | Form::Lattice(_) => None,
        }
    }

    /// The words of a record, if it is symmetric.
    #[inline]
    pub const fn record_words(self) -> Option<usize> {
        match self.form {
            Form::Plain | Form::Tabled(_) | Form::Nested(_) => None,
            Form::Nvfp4 => Some(2),
            Form::Lattice(lattice) => Some(lattice.record_words()),
        }
    }

    /// The scale and the bias of one of the four groups under a record of NVFP4.
    pub fn nvfp4_terms(record: &[u8], group: usize) -> [f32; 2] {
        let scale = f32::from_le_bytes(std::array::from_fn(|at| record[at])) * Fp8::decode(record[4 + group]);
        [scale, -f32::from(Table::Fp4.zero()) * scale]
    }

    /// The columns under one stored scale.
    #[inline]
    pub const fn span(self) -> usize {
        match self.form {
            Form::Plain | Form::Tabled(_) => self.group,
            Form::Nested(_) => Self::BLOCK,
            Form::Nvfp4 => 64,
            Form::Lattice(_) => Lattice::SPAN,
        }
    }

    /// What `code` counts for.
    pub fn level(self, code: u8) -> u8 {
        self.table().map_or(code, |table| table.entries()[usize::from(code)])
    }

    /// The bytes of a row's codes, scales, biases, and factors or records.
    pub fn row_parts(self, cols: usize) -> [usize; 4] {
        if let Some(words) = self.record_words() {
            return [cols * self.bits / 8, 0, 0, cols / self.span() * 4 * words];
        }
        let scales = cols / self.span() * self.scales.size();
        [cols * self.bits / 8, scales, scales, self.factors().map_or(0, |_| cols / 16)]
    }

    /// The bytes of a whole row.
    pub fn row_bytes(self, cols: usize) -> usize {
        self.row_parts(cols).iter().sum()
    }

    /// Those parts of a row.
    pub fn split_row(self, mut row: &[u8], cols: usize) -> [&[u8]; 4] {
        self.row_parts(cols).map(|len| row.split_off(..len).expect("the row is whole"))
    }

    /// Like [`Self::split_row`], to fill them.
    pub fn split_row_mut(self, mut row: &mut [u8], cols: usize) -> [&mut [u8]; 4] {
        self.row_parts(cols).map(|len| row.split_off_mut(..len).expect("the row is whole"))
    }
}

impl fmt::Display for Affine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { bits, group, .. } = self;
        match self.form {
            Form::Plain => write!(f, "{bits}bit/{group}"),
            Form::Nested(_) => write!(f, "{bits}bit/{group}/{}", Self::BLOCK),
            Form::Tabled(Table::NonLinear) => write!(f, "iq4/{group}"),
            Form::Tabled(Table::Fp4) => write!(f, "fp4/{group}"),
            Form::Nvfp4 => f.write_str("nvfp4"),
            Form::Lattice(lattice) => lattice.fmt(f),
        }
    }
}
