//! The operands that a vector instruction reads.

use std::mem::MaybeUninit;

use super::float::widen;
use super::syntax::{Operand, Part, Place, Statement};
use super::value::Kind;
use crate::gpu::wave::{Lanes, Wave, each_lane};

pub enum Source {
    Vector(usize),
    Scalar(usize),
    /// The low and the high word, for every lane.
    Constant(Box<[Lanes; 2]>),
    Modified(Box<Modified>),
}

/// A source with modifiers, which apply in the order of the fields.
pub struct Modified {
    plain: Source,
    /// The high word of a 64-bit operand has the sign, and the low word is left alone.
    word: usize,
    /// The shifts that bring down the 16 bits which become the low half, and the high one.
    shifts: [u32; 2],
    is_widened: bool,
    cleared: u32,
    flipped: u32,
}

/// The modifiers that have a bit for each operand.
#[derive(Default)]
pub struct Selectors {
    pub op_sel: [bool; 4],
    op_sel_hi: [bool; 4],
    neg_lo: [bool; 4],
    neg_hi: [bool; 4],
}

impl Selectors {
    /// Takes those that mean something for these operands.
    pub fn take(s: &mut Statement, kinds: &[Kind]) -> Self {
        let mut selectors = Self::default();
        let is_packed = kinds[0].is_packed();
        let is_mixed = kinds[0] == Kind::Mixed;
        if is_packed || is_mixed || kinds.iter().any(|kind| kind.is_narrow()) {
            selectors.op_sel = s.bits_or("op_sel", false);
        }
        if is_packed || is_mixed {
            selectors.op_sel_hi = s.bits_or("op_sel_hi", is_packed);
        }
        if kinds[0] == Kind::PackedF16 {
            selectors.neg_lo = s.bits_or("neg_lo", false);
            selectors.neg_hi = s.bits_or("neg_hi", false);
        }
        selectors
    }
}

impl Source {
    pub fn plain(place: Place, kind: Kind) -> Option<Self> {
        Some(match place {
            Place::Vector(register) => Self::Vector(register),
            Place::Scalar(register) => Self::Scalar(register),
            Place::Nothing | Place::Integer(_) | Place::Literal(_) | Place::Float(_) => {
                let bits = kind.constant(place)?;
                Self::Constant(Box::new([[bits as u32; 32], [(bits >> 32) as u32; 32]]))
            }
        })
    }

    /// The instruction's source number `index`.
    pub fn new(operand: Operand, kind: Kind, selectors: &Selectors, index: usize) -> Option<Self> {
        let is_widened = kind == Kind::Mixed && selectors.op_sel_hi[index];
        let plain = Self::plain(operand.place, if is_widened { Kind::F16 } else { kind })?;
        let has_halves = kind.is_narrow() || kind.is_packed() || is_widened;
        if operand.sign_extends || operand.part != Part::Whole && !kind.is_narrow() && !is_widened {
            return None;
        }
        let is_high = operand.part == Part::High || has_halves && selectors.op_sel[index];
        let takes_high = [is_high, !kind.is_packed() || selectors.op_sel_hi[index]];
        let sign = if kind.is_narrow() { 1 << 15 } else { 1 << 31 };
        let only_if = |condition: bool, bits: u32| if condition { bits } else { 0 };
        let neg_lo = selectors.neg_lo[index];
        let neg_hi = selectors.neg_hi[index];
        // On an f32 among packed operands, `neg_hi` is the absolute value.
        let (cleared, flipped) = if kind.is_packed() {
            (0, only_if(neg_lo, 1 << 15) | only_if(neg_hi, 1 << 31))
        } else {
            (only_if(operand.absolute || neg_hi, sign), only_if(operand.negate || neg_lo, sign))
        };
        if takes_high == [false, true] && !is_widened && cleared | flipped == 0 {
            return Some(plain);
        }
        let word = kind.is_wide().into();
        let shifts = takes_high.map(|high| only_if(high, 16));
        Some(Self::Modified(Box::new(Modified { plain, word, shifts, is_widened, cleared, flipped })))
    }

    /// One word of the operand. `spare` holds it if no register does.
    #[inline(always)]
    pub fn read<'a>(
        &'a self,
        wave: &'a Wave,
        half: usize,
        word: usize,
        spare: &'a mut MaybeUninit<Lanes>,
    ) -> &'a Lanes {
        // Tested first, to spare the commonest case a jump table.
        if let Self::Vector(register) = self {
            return &wave.vgprs[half][register + word];
        }
        match self {
            Self::Vector(_) => unreachable!(),
            Self::Scalar(register) => spare.write([wave.sgprs[register + word]; 32]),
            Self::Constant(words) => &words[word],
            // SAFETY: sources are read only by actions, and there are none without AVX2.
            Self::Modified(modified) => spare.write(unsafe { modified.read(wave, half, word) }),
        }
    }

    /// One half's bits of a mask.
    #[inline(always)]
    pub fn mask(&self, wave: &Wave, half: usize) -> u32 {
        match self {
            Self::Scalar(register) => wave.sgprs[register + half],
            Self::Constant(words) => words[half][0],
            Self::Vector(_) | Self::Modified(_) => unreachable!("the encoding has only scalar masks"),
        }
    }
}

impl Modified {
    #[target_feature(enable = "avx2")]
    #[inline(never)]
    fn read(&self, wave: &Wave, half: usize, word: usize) -> Lanes {
        let mut spare = MaybeUninit::uninit();
        let plain = self.plain.read(wave, half, word, &mut spare);
        if word != self.word {
            return *plain;
        }
        let [low, high] = self.shifts;
        let finish = |bits: u32| bits & !self.cleared ^ self.flipped;
        if self.is_widened {
            return each_lane(|lane| finish(widen(plain[lane] >> low).to_bits()));
        }
        each_lane(|lane| finish(plain[lane] >> low & 0xffff | plain[lane] >> high << 16))
    }
}
