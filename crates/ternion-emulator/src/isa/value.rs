//! The types of operands. An instruction's closure names them, and that decides how its registers are read and written.

use super::float::{narrow, widen};
use super::syntax::Place;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Absent,
    /// The lane's number in its wave. It takes up no operand.
    Lane,
    /// The lane's bit of a scalar mask.
    Mask,
    Bits16,
    Bits32,
    Bits64,
    Signed64,
    F16,
    F32,
    F64,
    Packed16,
    PackedF16,
    Mixed,
}

impl Kind {
    #[inline(always)]
    pub const fn is_narrow(self) -> bool {
        matches!(self, Self::Bits16 | Self::F16)
    }

    #[inline(always)]
    pub const fn is_wide(self) -> bool {
        matches!(self, Self::Bits64 | Self::Signed64 | Self::F64)
    }

    pub const fn is_packed(self) -> bool {
        matches!(self, Self::Packed16 | Self::PackedF16)
    }

    /// The bits of a constant operand.
    pub fn constant(self, place: Place) -> Option<u64> {
        Some(match place {
            Place::Vector(_) | Place::Scalar(_) => return None,
            Place::Nothing => 0,
            Place::Literal(bits) if self == Self::F64 => (bits as u64) << 32,
            Place::Literal(bits) if self == Self::Signed64 => bits as i32 as u64,
            Place::Integer(bits) | Place::Literal(bits) => bits as u64,
            Place::Float(value) if self.is_wide() => value.to_bits(),
            Place::Float(value) if matches!(self, Self::F16 | Self::PackedF16) => narrow(value as f32).into(),
            Place::Float(value) => (value as f32).to_bits().into(),
        })
    }
}

pub trait Value: Copy + 'static {
    const KIND: Kind;
    /// Ignores the bits beyond the type's width.
    fn from_register(bits: u64) -> Self;
    /// Leaves the bits beyond the type's width clear.
    fn to_register(self) -> u64;
}

/// An f16, widened. Sums, products and quotients of these round to the same f16 by way of f32 as directly.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Half(pub f32);

/// An operand of `v_fma_mix`: an f32, or an f16 if `op_sel_hi` says so.
#[derive(Clone, Copy)]
pub struct Mixed(pub f32);

#[derive(Clone, Copy)]
pub struct Lane(pub u32);

macro_rules! values {
    ($($type:ty, $kind:ident, $from:expr, $to:expr;)*) => {$(
        impl Value for $type {
            const KIND: Kind = Kind::$kind;
            #[inline(always)]
            fn from_register(bits: u64) -> Self {
                apply(bits, $from)
            }
            #[inline(always)]
            fn to_register(self) -> u64 {
                apply(self, $to)
            }
        }
    )*};
}

/// Gives the table's closures their types.
#[inline(always)]
fn apply<A, B>(argument: A, function: impl Fn(A) -> B) -> B {
    function(argument)
}

values! {
    (), Absent, |_| (), |()| 0;
    Lane, Lane, |bits| Lane(bits as u32), |lane| lane.0.into();
    bool, Mask, |bits| bits as u32 != 0, u64::from;
    u16, Bits16, |bits| bits as u16, u64::from;
    i16, Bits16, |bits| bits as i16, |value| (value as u16).into();
    u32, Bits32, |bits| bits as u32, u64::from;
    i32, Bits32, |bits| bits as i32, |value| (value as u32).into();
    u64, Bits64, |bits| bits, |value| value;
    i64, Signed64, |bits| bits as i64, |value| value as u64;
    Half, F16, |bits| Half(widen(bits as u32)), |value| narrow(value.0).into();
    f32, F32, |bits| f32::from_bits(bits as u32), |value| value.to_bits().into();
    f64, F64, f64::from_bits, f64::to_bits;
    Mixed, Mixed, |bits| Mixed(f32::from_bits(bits as u32)), |value| value.0.to_bits().into();
}

/// The low and the high half of a register, for the packed instructions.
impl<T: Value> Value for [T; 2] {
    const KIND: Kind = if matches!(T::KIND, Kind::F16) { Kind::PackedF16 } else { Kind::Packed16 };

    #[inline(always)]
    fn from_register(bits: u64) -> Self {
        [T::from_register(bits), T::from_register((bits as u32 >> 16).into())]
    }

    #[inline(always)]
    fn to_register(self) -> u64 {
        (self[0].to_register() as u32 | (self[1].to_register() as u32) << 16).into()
    }
}
