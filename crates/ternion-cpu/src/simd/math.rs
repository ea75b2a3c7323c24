//! What follows from the operations of a [`Simd`].

use bytemuck::{Pod, cast};

use super::{LANES, Simd};

/// Loads, stores, reductions and elementary functions.
pub trait VectorMath: Simd {
    #[inline(always)]
    fn zero(self) -> Self::Floats {
        self.splat(0.0)
    }

    /// The first lanes of `x`, followed by `fill` if it is short.
    #[inline(always)]
    fn load_or(self, x: &[f32], fill: f32) -> Self::Floats {
        cast(padded(x, fill))
    }

    /// The first lanes of `x`, followed by zeros if it is short.
    #[inline(always)]
    fn load(self, x: &[f32]) -> Self::Floats {
        self.load_or(x, 0.0)
    }

    /// Stores as many lanes as `out` has room for.
    #[inline(always)]
    fn store(self, x: Self::Floats, out: &mut [f32]) {
        store_lanes(cast(x), out);
    }

    #[inline(always)]
    fn sum(self, x: Self::Floats) -> f32 {
        self.sums([x; 4])[0]
    }

    /// The largest lane. None may be NaN.
    #[inline(always)]
    fn largest(self, x: Self::Floats) -> f32 {
        self.maxima([x; 4])[0]
    }

    #[inline(always)]
    fn abs(self, x: Self::Floats) -> Self::Floats {
        cast(self.and(cast(x), u32::MAX >> 1))
    }

    /// `e^x`, to about two units in the last place. It is zero below -87, and stops growing at 88.
    #[inline(always)]
    fn exp(self, x: Self::Floats) -> Self::Floats {
        self.exps([x])[0]
    }

    /// The same for several vectors in step. Alone, each instruction waits for the one before.
    #[inline(always)]
    fn exps<const N: usize>(self, x: [Self::Floats; N]) -> [Self::Floats; N] {
        // Adding 1.5 * 2^23 leaves a rounded integer in the low bits, and 127 more makes that a biased exponent.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        // The first part has few enough bits that its product with any exponent is exact.
        const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
        let (floor, mut rounded, mut rest, mut series) = (self.splat(-87.0), x, x, [self.splat(1.0 / 720.0); N]);
        for i in 0..N {
            let clamped = self.min(self.splat(88.0), self.max(floor, x[i]));
            rounded[i] = self.mul_add(clamped, self.splat(std::f32::consts::LOG2_E), self.splat(ROUNDER));
            let exponent = rounded[i] - self.splat(ROUNDER);
            rest[i] =
                self.mul_add(exponent, self.splat(-LN_2[1]), self.mul_add(exponent, self.splat(-LN_2[0]), clamped));
        }
        for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            for i in 0..N {
                series[i] = self.mul_add(series[i], rest[i], self.splat(coefficient));
            }
        }
        for i in 0..N {
            let power_of_two: Self::Floats = cast(self.shift_left(cast(rounded[i]), 23));
            series[i] = self.if_less(x[i], floor, self.zero(), series[i] * power_of_two);
        }
        series
    }
}

impl<S: Simd> VectorMath for S {}

/// The first lanes of `x`, followed by `fill` if it is short.
#[inline(always)]
pub fn padded<T: Pod>(x: &[T], fill: T) -> [T; LANES] {
    #[cold]
    #[inline(never)]
    fn short<T: Pod>(x: &[T], fill: T) -> [T; LANES] {
        let mut lanes = [fill; LANES];
        lanes[..x.len()].copy_from_slice(x);
        lanes
    }
    let tail;
    *match x.first_chunk() {
        Some(whole) => whole,
        None => {
            tail = short(x, fill);
            &tail
        }
    }
}

/// Stores as many lanes as `out` has room for.
#[inline(always)]
pub fn store_lanes<T: Pod>(lanes: [T; LANES], out: &mut [T]) {
    #[cold]
    #[inline(never)]
    fn short<T: Pod>(lanes: [T; LANES], out: &mut [T]) {
        out.copy_from_slice(&lanes[..out.len()]);
    }
    match out.first_chunk_mut() {
        Some(whole) => *whole = lanes,
        None => short(lanes, out),
    }
}
