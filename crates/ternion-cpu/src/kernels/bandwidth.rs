//! Measures how fast the threads read memory, the way that decode reads it.

use std::hint::black_box;
use std::time::{Duration, Instant};

use bytemuck::{cast, cast_slice_mut};
use ternion_plan::Result;

use crate::pool::Pool;
use crate::region::{Pages, Region};
use crate::simd::{Line, Simd, VectorMath, prefetch_stream, vectorized};

/// The size of the buffer that is read when no matrix is loaded: more than most last-level caches.
const STAND_IN_BYTES: u64 = 512 << 20;
const TASK_LINES: usize = 1024;
const PASSES: usize = 3;

/// The best rate, in bytes a second, at which `weights` are read. Weights that fit in a cache show that cache's rate.
pub fn read_bandwidth<S: Simd>(s: S, pool: &mut Pool, weights: &[Line]) -> Result<f64> {
    let mut stand_in = Region::new(if weights.is_empty() { STAND_IN_BYTES } else { 0 }, Pages::Huge)?;
    // Pages that were never written would all be one page of zeros.
    stand_in.fill(1);
    let lines = if weights.is_empty() { cast_slice_mut(&mut stand_in) } else { weights };
    // Processors differ in how many streams keep their prefetchers busiest, and in whether hints help those.
    let ways = [rate::<S, 2, false>, rate::<S, 4, false>, rate::<S, 4, true>, rate::<S, 8, true>];
    let rates = ways.map(|rate| rate(s, pool, lines));
    Ok(rates.into_iter().fold(0.0, f64::max))
}

fn rate<S: Simd, const STREAMS: usize, const HINTED: bool>(s: S, pool: &mut Pool, lines: &[Line]) -> f64 {
    let len = lines.len() / STREAMS;
    let mut best = Duration::MAX;
    for _ in 0..PASSES {
        let start = Instant::now();
        pool.run(len.div_ceil(TASK_LINES), |task| {
            vectorized!(s, {
                // Unlike a sum, a maximum takes no longer over bits that happen to read as subnormal.
                let mut tops = [s.zero(); STREAMS];
                for at in task * TASK_LINES..len.min((task + 1) * TASK_LINES) {
                    for (stream, top) in tops.iter_mut().enumerate() {
                        let line = &lines[stream * len + at];
                        if HINTED {
                            prefetch_stream(line);
                        }
                        *top = s.max(cast(*line), *top);
                    }
                }
                black_box(tops);
            });
        });
        best = best.min(start.elapsed());
    }
    (len * STREAMS * size_of::<Line>()) as f64 / best.max(Duration::from_nanos(1)).as_secs_f64()
}
