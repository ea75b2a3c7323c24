//! What a kernel must know of an affine format when it is compiled, and how it reads the codes.

use bytemuck::{Zeroable, cast};
use ternion_plan::{Affine, Form, Table};

use crate::simd::{Line, Simd};
use crate::weights::affine::{Field, fields};

pub trait Codes {
    const BITS: usize;
    const FORM: Form;
    const TABLE: Option<Table> = Affine { form: Self::FORM, ..Affine::NVFP4 }.table();
    /// The bits of what a code counts for.
    const LEVEL_BITS: usize = match Self::TABLE {
        Some(Table::NonLinear) => 8,
        Some(Table::Fp4) => 5,
        None => Self::BITS,
    };
}

/// Whether a record gives each run a scale, and no bias.
pub const fn has_run_scales(form: Form) -> bool {
    matches!(form, Form::Iq4Xs | Form::Centred | Form::Mxfp4)
}

/// Codes that count for themselves. Their group size and the contents of their header are read at run time.
pub struct Plain<const BITS: usize>;

impl<const BITS: usize> Codes for Plain<BITS> {
    const BITS: usize = BITS;
    const FORM: Form = Form::Plain;
}

/// Plain bytes whose top bit is clear.
pub struct Septets;

impl Codes for Septets {
    const BITS: usize = 8;
    const FORM: Form = Form::Plain;
    const LEVEL_BITS: usize = 7;
}

/// An entry of [`Affine::SPECIAL`].
pub struct Special<const INDEX: usize>;

impl<const INDEX: usize> Codes for Special<INDEX> {
    const BITS: usize = Affine::SPECIAL[INDEX].bits;
    const FORM: Form = Affine::SPECIAL[INDEX].form;
}

/// Evaluates an expression with a type bound to the [`Codes`] of a format that needs no [decoder](super::symmetric::decoder).
macro_rules! with_codes {
    ($affine:expr, $name:ident => $body:expr) => {
        with_codes!($affine, $name => $body, 0 1 2 3 4 5 6 7 8 9 10)
    };
    ($affine:expr, $name:ident => $body:expr, $($index:literal)+) => {{
        const { assert!(matches!(Affine::SPECIAL[[$($index),+].len()].form, ternion_plan::Form::Nvfp4)) };
        match Affine::SPECIAL.iter().position(|&special| special == $affine) {
            $(Some($index) => {
                type $name = codes::Special<$index>;
                $body
            })+
            _ => $crate::weights::affine::with_bits!($affine.bits, BITS => {
                type $name = codes::Plain<BITS>;
                $body
            }),
        }
    }};
}
pub(crate) use with_codes;

/// The `width` bits from `place` of what a step's codes count for, one code in each byte.
#[inline(always)]
pub fn digits<S: Simd, C: Codes>(s: S, run: &[Line], step: usize, (place, width): (u32, u32)) -> S::Words {
    if const { C::BITS == 8 && C::LEVEL_BITS <= S::CODE_BITS } {
        return cast(run[step]);
    }
    let mut codes = S::Words::zeroed();
    for Field { line, shift, mask, place } in fields(C::BITS, step) {
        if mask != 0 {
            codes = s.or(codes, s.shift_left(s.and(s.shift_right(cast(run[line]), shift), mask), place));
        }
    }
    let mask = (1 << width) - 1;
    let Some(table) = C::TABLE else { return s.and(s.shift_right(codes, place), mask * 0x0101_0101) };
    let entries = u128::from_le_bytes(table.entries()) >> place & (u128::from(mask) * (u128::MAX / 255));
    s.look_up_bytes(entries.to_le_bytes(), codes)
}
