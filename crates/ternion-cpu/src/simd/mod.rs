//! Vectors of 16 lanes, which is one cache line, on every instruction set.
//!
//! The binary is built for a baseline processor, so an intrinsic is inlined only into code that is itself inlined into
//! [`Simd::enter`]. Kernels therefore wrap their loops in [`vectorized!`], mark their helpers `#[inline(always)]`, and
//! keep vector operations out of closures and iterator adapters.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{Pod, Zeroable, cast};
use half::f16;

#[cfg(target_arch = "x86_64")]
pub use amx::{Amx, TILE_ROWS, Tiles};
pub use math::{VectorMath, padded, store_lanes};

use crate::Isa;

/// The 32-bit lanes in a vector.
pub const LANES: usize = 16;

/// A vector in memory, filling one cache line.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [u32; LANES]);

impl Line {
    pub const ZERO: Self = Self([0; LANES]);
}

/// An instruction set. A value of the type proves that the processor has it.
pub trait Simd: Copy + Send + Sync {
    /// Whether 32 vectors fit in registers. If not, kernels count on 8.
    const ROOMY: bool;
    /// Whether [`Self::dot`] is one instruction.
    const HAS_DOT_PRODUCT: bool;
    /// Whether it has [`Self::dot_woven`].
    const HAS_WOVEN_PRODUCT: bool = false;
    /// The widest codes that [`Self::dot`] takes.
    const CODE_BITS: usize;

    /// `f32` lanes.
    type Floats: Pod
        + Add<Output = Self::Floats>
        + Sub<Output = Self::Floats>
        + Mul<Output = Self::Floats>
        + Div<Output = Self::Floats>;
    /// 32-bit integer lanes.
    type Words: Pod;

    /// Runs `work` with the instruction set enabled. Use [`vectorized!`].
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, x: f32) -> Self::Floats;
    /// `a * b + c`, rounded once where the hardware can.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `b` if either is NaN, as x86's instruction gives. NEON's does not.
    #[inline(always)]
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        self.if_less(b, a, a, b)
    }
    /// `b` if either is NaN.
    #[inline(always)]
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        self.if_less(a, b, a, b)
    }
    /// `if a < b { then } else { otherwise }` in each lane.
    fn if_less(self, a: Self::Floats, b: Self::Floats, then: Self::Floats, otherwise: Self::Floats) -> Self::Floats;
    /// Bit `i` is set if lane `i` has `a >= b`.
    fn at_least(self, a: Self::Floats, b: Self::Floats) -> u16;
    /// The sum of the lanes of each of four vectors.
    fn sums(self, x: [Self::Floats; 4]) -> [f32; 4];
    /// The same for sixteen vectors, with a lane for each.
    #[inline(always)]
    fn sums_in_lanes(self, [a, b, c, d]: [[Self::Floats; 4]; 4]) -> Self::Floats {
        cast([self.sums(a), self.sums(b), self.sums(c), self.sums(d)])
    }
    /// The same for the low halves of four vectors, and for their high halves.
    #[inline(always)]
    fn half_sums(self, x: [Self::Floats; 4]) -> [[f32; 4]; 2] {
        // The compiler drops an addition of minus zero.
        let (x, mut apart): ([[[f32; LANES / 2]; 2]; 4], _) = (cast(x), [[[[-0.0; LANES / 2]; 2]; 4]; 2]);
        for (vector, [low, high]) in x.into_iter().enumerate() {
            (apart[0][vector][0], apart[1][vector][0]) = (low, high);
        }
        [self.sums(cast(apart[0])), self.sums(cast(apart[1]))]
    }
    /// The largest lane of each of four vectors. None may be NaN.
    fn maxima(self, x: [Self::Floats; 4]) -> [f32; 4];

    fn widen_f16(self, x: &[f16; LANES]) -> Self::Floats;
    /// Rounds to nearest, with ties to even.
    fn narrow_f16(self, x: Self::Floats) -> [f16; LANES];
    /// Rounds to nearest, with ties to even. The lanes must be in range.
    fn narrow_i8(self, x: Self::Floats) -> [i8; LANES];
    /// Converts signed integers.
    fn to_floats(self, x: Self::Words) -> Self::Floats;

    fn shift_left(self, x: Self::Words, bits: u32) -> Self::Words;
    fn shift_right(self, x: Self::Words, bits: u32) -> Self::Words;
    fn and(self, x: Self::Words, mask: u32) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    /// The entries of `table` that each lane's two lowest bits pick.
    fn look_up(self, table: [f32; 4], x: Self::Words) -> Self::Floats;
    /// The entries of `table` that the bytes pick. Each must be less than 16.
    fn look_up_bytes(self, table: [u8; 16], x: Self::Words) -> Self::Words;

    /// The 16-bit entries of `table` that the lanes' halves pick. It has a power of two of them, and then one more line.
    #[inline(always)]
    fn look_up_shorts(self, table: &[Line], x: Self::Words) -> Self::Words {
        let entries: &[u16] = bytemuck::cast_slice(&table[..table.len() - 1]);
        let mut shorts: [u16; 2 * LANES] = cast(x);
        for short in &mut shorts {
            *short = entries[usize::from(*short) & (entries.len() - 1)];
        }
        cast(shorts)
    }

    /// Adds the 16-bit halves of the lanes, wrapping.
    fn add_shorts(self, a: Self::Words, b: Self::Words) -> Self::Words;
    /// Subtracts the 16-bit halves of the lanes, wrapping.
    fn sub_shorts(self, a: Self::Words, b: Self::Words) -> Self::Words;

    /// Starts a run of [`Self::dot`] that will be added to `sums`.
    fn begin_dots(self, sums: &Line) -> Self::Words;
    /// Adds to each lane the dot product of its four unsigned bytes in `codes` with the four signed bytes of `x`.
    /// Without [`Self::HAS_DOT_PRODUCT`], a run keeps each half of a lane in 16 bits, so its length times its largest
    /// code must not exceed 128.
    fn dot(self, run: Self::Words, codes: Self::Words, x: u32) -> Self::Words;
    /// Ends the run, leaving the totals in `sums`.
    fn end_dots(self, run: Self::Words, sums: &mut Line);

    /// Puts the lanes of two vectors side by side, in the order that [`Self::dot_woven`] takes.
    fn weave(self, _vectors: [Self::Words; 2]) -> [Self::Words; 2] {
        unreachable!("this instruction set has no woven product")
    }
    /// Undoes [`Self::weave`].
    fn unweave(self, _woven: [Self::Words; 2]) -> [Self::Words; 2] {
        unreachable!("this instruction set has no woven product")
    }
    /// [`Self::dot`] for two tokens and two steps at once. The tokens' `sums` are woven, and so are the steps' `codes`. `x` is by
    /// token and then by step.
    fn dot_woven(self, _sums: [Self::Words; 2], _codes: [Self::Words; 2], _x: [[u32; 2]; 2]) -> [Self::Words; 2] {
        unreachable!("this instruction set has no woven product")
    }

    /// Keeps the compiler from regrouping the additions to an integer sum, in a tile of `T` tokens. With several, it would
    /// finish one sum at a time, which spills the weights and leaves each instruction waiting for the last.
    #[inline(always)]
    fn settle<const T: usize>(self, sum: Self::Words) -> Self::Words {
        sum
    }

    /// Has a float sum finished here, in a tile of `T` tokens. The compiler would put its last term off until the sum is next
    /// used, when there may be no register to spare.
    #[inline(always)]
    fn pin<const T: usize>(self, sum: Self::Floats) -> Self::Floats {
        sum
    }

    /// Whether [`Self::dot_pairs`] is one instruction.
    #[inline(always)]
    fn has_bf16_products(self) -> bool {
        false
    }
    /// Adds to each lane of `sums` the dot product of its two bf16 numbers in `pairs` with the two in `x`. It is called only if
    /// [`Self::has_bf16_products`].
    fn dot_pairs(self, _sums: Self::Words, _pairs: Self::Words, _x: u32) -> Self::Words {
        unreachable!("this instruction set has no products of bf16")
    }

    /// The matrix unit, if it is to be used.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn amx(self) -> Option<Amx> {
        None
    }

    /// Whether its own prefetcher keeps far enough ahead of a few streams, and is only hindered by hints from as far.
    #[inline(always)]
    fn follows_streams(self) -> bool {
        false
    }

    /// Whether [`Self::dot_lanes`] and two of [`Self::add_bytes`] take less time than two of [`Self::dot`].
    #[inline(always)]
    fn has_idle_adders(self) -> bool {
        false
    }
    /// Adds the bytes of `x` to those of each lane, wrapping.
    #[inline(always)]
    fn add_bytes(self, a: Self::Words, x: u32) -> Self::Words {
        let (a, x): ([u8; 4 * LANES], _) = (cast(a), x.to_le_bytes());
        cast::<[u8; 4 * LANES], _>(std::array::from_fn(|at| a[at].wrapping_add(x[at % 4])))
    }
    /// Adds to each lane of `sums` the dot product of its own bytes in the other two, wrapping.
    #[inline(always)]
    fn dot_lanes(self, sums: Self::Words, unsigned: Self::Words, signed: Self::Words) -> Self::Words {
        let (mut sums, unsigned, signed): ([i32; LANES], [u8; 4 * LANES], [i8; 4 * LANES]) =
            (cast(sums), cast(unsigned), cast(signed));
        for at in 0..4 * LANES {
            sums[at / 4] = sums[at / 4].wrapping_add(i32::from(unsigned[at]) * i32::from(signed[at]));
        }
        cast(sums)
    }
}

/// Implements an arithmetic operator for the calling module's `Floats`, in terms of what two of them wrap.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operator {
    ($trait:ident, $method:ident, |$a:ident, $b:ident| $result:expr) => {
        impl $trait for Floats {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                let (Self($a), Self($b)) = (self, other);
                Self($result)
            }
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use operator;

/// Evaluates a block with the instructions of a [`Simd`] enabled.
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $simd.enter(
            #[inline(always)]
            move || $body,
        )
    };
}
pub(crate) use vectorized;

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub enum Target {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(avx2::Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2<false>),
    #[cfg(target_arch = "aarch64")]
    NeonI8mm(neon::Neon<true, true>),
    #[cfg(target_arch = "aarch64")]
    NeonDot(neon::Neon<true, false>),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<false, false>),
    Portable(portable::Portable),
}

impl Target {
    pub fn detect(isa: Isa) -> Option<Self> {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Amx => avx512::Avx512::detect()?.with_bf16()?.with_amx().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 => avx512::Avx512::detect()?.with_bf16().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni => avx512::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni => avx2::Avx2::detect().map(Self::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(not(target_arch = "x86_64"))]
            Isa::Amx | Isa::Avx512Bf16 | Isa::Avx512Vnni | Isa::AvxVnni | Isa::Avx2 => None,
            #[cfg(target_arch = "aarch64")]
            Isa::NeonI8mm => neon::Neon::detect().map(Self::NeonI8mm),
            #[cfg(target_arch = "aarch64")]
            Isa::NeonDot => neon::Neon::detect().map(Self::NeonDot),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => neon::Neon::detect().map(Self::Neon),
            #[cfg(not(target_arch = "aarch64"))]
            Isa::NeonI8mm | Isa::NeonDot | Isa::Neon => None,
            Isa::Portable => Some(Self::Portable(portable::Portable)),
        }
    }
}

/// Evaluates an expression with a name bound to a [`Target`]'s [`Simd`].
macro_rules! with_simd {
    ($target:expr, $simd:ident => $body:expr) => {
        match $target {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Target::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Target::AvxVnni($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Target::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Target::NeonI8mm($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Target::NeonDot($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Target::Neon($simd) => $body,
            $crate::simd::Target::Portable($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

/// Makes the compiler align the enclosing function's stack to a cache line. It otherwise lets the registers that it
/// spills there straddle two.
#[inline(always)]
pub fn align_spills() {
    std::hint::black_box(Line::ZERO);
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch changes nothing, and never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Like [`prefetch`], but only as far as the second-level cache, which can have more lines on their way.
#[inline(always)]
pub fn prefetch_early<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as for `prefetch`.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch changes nothing, and never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Asks for a line that is well ahead of this one in a stream of weights, so that memory stays busy through the
/// arithmetic between reads. Streams come fastest when they take turns line by line.
#[inline(always)]
pub fn prefetch_stream(line: &Line) {
    const LINES_AHEAD: usize = 64;
    prefetch_early(std::ptr::from_ref(line).wrapping_add(LINES_AHEAD));
}

/// Keeps streams of weights coming for a tile of `T` tokens, given a line of each.
#[inline(always)]
pub fn prefetch_streams<S: Simd, const P: usize, const T: usize>(s: S, lines: [&Line; P]) {
    /// Enough to cover the way from the second-level cache.
    const NEAR_LINES: usize = 4;
    if T == 1 && s.follows_streams() {
        for line in lines {
            prefetch(std::ptr::from_ref(line).wrapping_add(NEAR_LINES));
        }
    } else {
        for line in lines {
            prefetch_stream(line);
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn is_amd() -> bool {
    std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth"
}
