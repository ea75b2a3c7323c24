//! The formats of grouped codes, onto which every quantized weight maps but FP8 and BitNet's projections.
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
    /// A stored bias is in units of its scale: minus the code that stands for zero. Sixteen bits could not hold their product.
    ZeroPoint,
    /// A code of two bits stands for one less than itself. A record is one group's f32 scale.
    Trits,
    /// A scale and a bias are stored for every [`Affine::BLOCK`] columns, and each group multiplies them by its factors.
    Nested(Factors),
    /// A code stands for its entry in [`Table::NonLinear`].
    Iq4Nl,
    /// Likewise, but a record is an f32 scale, and then a signed byte for each of four groups, which multiplies it.
    Iq4Xs,
    /// A code stands for its distance from the middle one. Records are as for [`Self::Mxfp4`], but in f16.
    Centred,
    /// The codes are those of [`Table::Fp4`]. A record is the bf16 scales of two groups. A row may end after the first, and
    /// then the second is zero.
    Mxfp4,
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

impl Form {
    /// Whether a record is just the scales of two groups, of which a row's last may be missing.
    #[inline]
    pub const fn has_paired_scales(self) -> bool {
        matches!(self, Self::Centred | Self::Mxfp4)
    }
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
    /// GGUF's non-linear codes, with a scale for each group.
    pub const IQ4_NL: Self = Self { bits: 4, group: 32, scales: DType::F16, form: Form::Iq4Nl };
    /// The same codes, with a factor for each group.
    pub const IQ4_XS: Self = Self { bits: 4, group: 32, scales: DType::F32, form: Form::Iq4Xs };
    /// Four-bit floats whose scales are powers of two, over the range of bf16.
    pub const MXFP4: Self = Self { bits: 4, group: 32, scales: DType::BF16, form: Form::Mxfp4 };
    /// NVIDIA's four-bit floats.
    pub const NVFP4: Self = Self { bits: 4, group: 16, scales: DType::F32, form: Form::Nvfp4 };
    /// All the formats whose form fixes their group.
    pub const SPECIAL: [Self; 19] = [
        Self::nested(2),
        Self::nested(3),
        Self::nested(4),
        Self::nested(5),
        Self::nested(6),
        Self::IQ4_NL,
        Self::IQ4_XS,
        Self::centred(4),
        Self::centred(5),
        Self::centred(8),
        Self::MXFP4,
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

    /// The format of GGUF's `Q4_0`, `Q5_0` or `Q8_0`.
    #[inline]
    pub const fn centred(bits: usize) -> Self {
        Self { bits, group: 32, scales: DType::F16, form: Form::Centred }
    }

    /// The format with a stored scale and zero point for each group.
    pub const fn with_zero_points(bits: usize, group: usize, scales: DType) -> Self {
        Self { bits, group, scales, form: Form::ZeroPoint }
    }

    /// The format of -1, 0 and 1 times any scale.
    pub const fn trits(group: usize) -> Self {
        Self { bits: 2, group, scales: DType::F32, form: Form::Trits }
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
        let is_known = is_plain && (matches!(form, Form::Plain | Form::ZeroPoint) || self == Self::trits(group));
        let multiple = if form.has_paired_scales() { group } else { self.span() };
        (is_known || Self::SPECIAL.contains(&self)) && cols.is_multiple_of(multiple)
    }

    /// The groups, or the part of one, in a *unit* of 32 columns.
    #[inline]
    pub const fn unit_groups(self) -> usize {
        32usize.div_ceil(self.group)
    }

    /// The factors, if it is nested.
    #[inline]
    pub const fn factors(self) -> Option<Factors> {
        if let Form::Nested(factors) = self.form { Some(factors) } else { None }
    }

    /// The table, if it has one.
    pub const fn table(self) -> Option<Table> {
        match self.form {
            Form::Iq4Nl | Form::Iq4Xs => Some(Table::NonLinear),
            Form::Mxfp4 | Form::Nvfp4 => Some(Table::Fp4),
            Form::Plain | Form::ZeroPoint | Form::Trits | Form::Centred | Form::Nested(_) | Form::Lattice(_) => None,
        }
    }

    /// The level that stands for zero, in a symmetric format with no lattice.
    pub fn zero(self) -> u8 {
        if self.form == Form::Trits { 1 } else { self.table().map_or(1 << (self.bits - 1), Table::zero) }
    }

    /// The words of a record, if it is symmetric.
    #[inline]
    pub const fn record_words(self) -> Option<usize> {
        match self.form {
            Form::Plain | Form::ZeroPoint | Form::Nested(_) | Form::Iq4Nl => None,
            Form::Trits | Form::Centred | Form::Mxfp4 => Some(1),
            Form::Iq4Xs | Form::Nvfp4 => Some(2),
            Form::Lattice(lattice) => Some(lattice.record_words()),
        }
    }

    /// The scale of one of the groups under a record, and the level that stands for zero. `None` for a lattice, and for
    /// a format that has no records.
    pub fn read_record(self, record: &[u8], group: usize) -> Option<[f32; 2]> {
        let first = || f32::from_le_bytes(std::array::from_fn(|at| record[at]));
        let scale = match self.form {
            Form::Plain | Form::ZeroPoint | Form::Nested(_) | Form::Iq4Nl | Form::Lattice(_) => return None,
            Form::Trits => first(),
            Form::Iq4Xs => first() * f32::from(record[4 + group] as i8),
            Form::Centred => half::f16::from_le_bytes([record[2 * group], record[2 * group + 1]]).into(),
            Form::Mxfp4 => f32::from_le_bytes([0, 0, record[2 * group], record[2 * group + 1]]),
            Form::Nvfp4 => first() * Fp8::decode(record[4 + group]),
        };
        Some([scale, self.zero().into()])
    }

    /// The columns under one stored scale, or one record.
    #[inline]
    pub const fn span(self) -> usize {
        match self.form {
            Form::Plain | Form::ZeroPoint | Form::Trits | Form::Iq4Nl => self.group,
            Form::Nested(_) => Self::BLOCK,
            Form::Centred | Form::Mxfp4 | Form::Nvfp4 => 64,
            Form::Iq4Xs => 128,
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
            return [cols * self.bits / 8, 0, 0, cols.div_ceil(self.span()) * 4 * words];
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
            Form::ZeroPoint => write!(f, "int{bits}/{group}"),
            Form::Centred => write!(f, "sym{bits}/{group}"),
            Form::Trits => write!(f, "trits/{group}"),
            Form::Iq4Nl | Form::Iq4Xs => write!(f, "iq4/{group}"),
            Form::Mxfp4 => write!(f, "fp4/{group}"),
            Form::Nvfp4 => f.write_str("nvfp4"),
            Form::Lattice(lattice) => lattice.fmt(f),
        }
    }
}
