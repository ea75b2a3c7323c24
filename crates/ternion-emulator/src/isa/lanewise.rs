//! Makes a vector instruction of a function of one lane's values.

use std::mem::MaybeUninit;

use super::float::{max, min, narrow, widen};
use super::source::{Selectors, Source};
use super::syntax::{Part, Place, Statement};
use super::value::{Kind, Value};
use super::{Action, Shared, action};
use crate::gpu::wave::{Lanes, Wave, each_lane};
use crate::simd::sign_mask;

/// What a lane gives: a value, its bit of a mask, or a value and a carry.
pub trait Output: 'static {
    const VALUE: Kind;
    const HAS_MASK: bool;
    fn split(self) -> (u64, bool);
}

impl<T: Value> Output for T {
    const VALUE: Kind = if Self::HAS_MASK { Kind::Absent } else { T::KIND };
    const HAS_MASK: bool = matches!(T::KIND, Kind::Mask);

    #[inline(always)]
    fn split(self) -> (u64, bool) {
        (self.to_register(), self.to_register() != 0)
    }
}

impl<T: Value> Output for (T, bool) {
    const VALUE: Kind = T::KIND;
    const HAS_MASK: bool = true;

    #[inline(always)]
    fn split(self) -> (u64, bool) {
        (self.0.to_register(), self.1)
    }
}

struct Operands {
    destination: usize,
    /// Where a 16-bit result goes in its register, and the bits that are kept beside it.
    shift: u32,
    kept: u32,
    is_clamped: bool,
    mask: usize,
    sources: [Source; 4],
}

impl Operands {
    /// `kinds` are those of the four sources and of the result.
    fn take(s: &mut Statement, kinds: [Kind; 5], has_mask: bool) -> Option<Self> {
        let result = kinds[4];
        let named = if result == Kind::Absent { Place::Vector(0).into() } else { s.operand()? };
        let destination = if result.is_narrow() { named.containing_vgpr()? } else { named.vgpr()? };
        let mask = if has_mask { s.scalar_destination()? } else { 0 };
        let selectors = Selectors::take(s, &kinds);
        let mut count = 0;
        let mut source = |kind| {
            if matches!(kind, Kind::Absent | Kind::Lane) {
                return Source::plain(Place::Nothing, kind);
            }
            count += 1;
            Source::new(s.operand()?, kind, &selectors, count - 1)
        };
        let sources = [source(kinds[0])?, source(kinds[1])?, source(kinds[2])?, source(kinds[3])?];
        // The bit of `op_sel` after the sources' is the destination's.
        let is_selected = selectors.op_sel.get(count) == Some(&true) || s.name == "v_fma_mixhi_f16";
        let shift = if named.part == Part::High || is_selected { 16 } else { 0 };
        let kept = if s.clears_high_half { 0 } else { !(0xffff << shift) };
        let is_clamped = matches!(result, Kind::F16 | Kind::F32) && s.flag("clamp");
        Some(Self { destination, shift, kept, is_clamped, mask, sources })
    }

    #[inline(always)]
    fn write<R: Output>(&self, wave: &mut Wave, half: usize, mut low: Lanes, high: &Lanes) {
        if matches!(R::VALUE, Kind::F16 | Kind::F32) && self.is_clamped {
            low = clamp(low, R::VALUE);
        }
        if R::VALUE.is_narrow() {
            let old = &wave.vgprs[half][self.destination];
            low = each_lane(|lane| old[lane] & self.kept | low[lane] << self.shift);
        }
        if R::VALUE != Kind::Absent {
            wave.write(half, self.destination, &low);
        }
        if R::VALUE.is_wide() {
            wave.write(half, self.destination + 1, high);
        }
    }
}

#[inline(never)]
fn clamp(values: Lanes, kind: Kind) -> Lanes {
    let clamp = |value| min(max(value, 0.0), 1.0);
    values
        .map(|bits| if kind == Kind::F16 { narrow(clamp(widen(bits))) } else { clamp(f32::from_bits(bits)).to_bits() })
}

/// One half of a source, as the type that the instruction reads.
struct Input<'a> {
    words: [&'a Lanes; 2],
    /// A mask's bits, or the number of the half's first lane.
    scalar: u32,
}

type Spare = [MaybeUninit<Lanes>; 2];

impl<'a> Input<'a> {
    #[inline(always)]
    fn read<T: Value>(source: &'a Source, wave: &'a Wave, half: usize, [low, high]: &'a mut Spare) -> Self {
        let mut input = Self { words: [&[0; 32]; 2], scalar: 32 * half as u32 };
        if T::KIND == Kind::Mask {
            input.scalar = source.mask(wave, half);
        } else if !matches!(T::KIND, Kind::Absent | Kind::Lane) {
            input.words[0] = source.read(wave, half, 0, low);
        }
        if T::KIND.is_wide() {
            input.words[1] = source.read(wave, half, 1, high);
        }
        input
    }

    #[inline(always)]
    fn at<T: Value>(&self, lane: usize) -> T {
        T::from_register(if T::KIND == Kind::Mask {
            (self.scalar >> lane & 1).into()
        } else if T::KIND == Kind::Lane {
            (self.scalar + lane as u32).into()
        } else {
            u64::from(self.words[0][lane]) | u64::from(self.words[1][lane]) << 32
        })
    }
}

/// `function` also runs for inactive lanes, on whatever they hold, so it must not panic.
pub fn quaternary<A: Value, B: Value, C: Value, D: Value, R: Output>(
    s: &mut Statement,
    function: impl Fn(A, B, C, D) -> R + Shared,
) -> Option<Action> {
    let operands = Operands::take(s, [A::KIND, B::KIND, C::KIND, D::KIND, R::VALUE], R::HAS_MASK)?;
    action(
        #[inline(always)]
        move |wave| {
            let mut masks = [0; 2];
            for (half, mask) in masks.iter_mut().enumerate().take(wave.halves) {
                if wave.exec(half) == 0 {
                    continue;
                }
                let [spare_a, spare_b, spare_c, spare_d] = &mut [[MaybeUninit::uninit(); 2]; 4];
                let a = Input::read::<A>(&operands.sources[0], wave, half, spare_a);
                let b = Input::read::<B>(&operands.sources[1], wave, half, spare_b);
                let c = Input::read::<C>(&operands.sources[2], wave, half, spare_c);
                let d = Input::read::<D>(&operands.sources[3], wave, half, spare_d);
                let (mut low, mut high, mut bits) = ([0; 32], [0; 32], [0; 32]);
                for lane in 0..32 {
                    let (value, bit) = function(a.at(lane), b.at(lane), c.at(lane), d.at(lane)).split();
                    (low[lane], high[lane]) = (value as u32, (value >> 32) as u32);
                    bits[lane] = u32::from(bit).wrapping_neg();
                }
                if R::HAS_MASK {
                    *mask = sign_mask(&bits) & wave.exec(half);
                }
                operands.write::<R>(wave, half, low, &high);
            }
            // Last, since the second half may read the register that takes the first half's bits.
            if R::HAS_MASK {
                wave.sgprs[operands.mask] = masks[0];
                if wave.halves == 2 {
                    wave.sgprs[operands.mask + 1] = masks[1];
                }
            }
            Ok(())
        },
    )
}

pub fn ternary<A: Value, B: Value, C: Value, R: Output>(
    s: &mut Statement,
    function: impl Fn(A, B, C) -> R + Shared,
) -> Option<Action> {
    quaternary(
        s,
        #[inline(always)]
        move |a, b, c, ()| function(a, b, c),
    )
}

pub fn binary<A: Value, B: Value, R: Output>(
    s: &mut Statement,
    function: impl Fn(A, B) -> R + Shared,
) -> Option<Action> {
    quaternary(
        s,
        #[inline(always)]
        move |a, b, (), ()| function(a, b),
    )
}

pub fn unary<A: Value, R: Output>(s: &mut Statement, function: impl Fn(A) -> R + Shared) -> Option<Action> {
    quaternary(
        s,
        #[inline(always)]
        move |a, (), (), ()| function(a),
    )
}

/// A packed instruction, which does the same to both halves of its registers.
pub fn pairwise<T: Value>(s: &mut Statement, function: impl Fn(T, T) -> T + Shared) -> Option<Action> {
    binary(
        s,
        #[inline(always)]
        move |a: [T; 2], b: [T; 2]| [function(a[0], b[0]), function(a[1], b[1])],
    )
}
