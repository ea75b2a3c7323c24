//! Measures how fast the threads read memory, the way that decode reads it.

use std::hint::black_box;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytemuck::{cast, cast_slice};
use ternion_plan::Result;

use crate::pool::Pool;
use crate::region::{Pages, Region};
use crate::simd::{Line, Simd, VectorMath, prefetch_stream, vectorized};
use crate::weights::Weights;

/// The size of the buffer that is read when no matrix is loaded: more than most last-level caches.
const STAND_IN_BYTES: u64 = 512 << 20;
/// Of each stream.
const TASK_LINES: usize = 1024;
const BATCH: usize = 16;
const PASSES: usize = 2;
/// Far more than any cache, and so enough of a large model.
const MOST_LINES: usize = (4 << 30) / size_of::<Line>();

/// The best rate, in bytes a second, at which `weights` are read. Weights that fit in a cache show that cache's rate.
pub fn read_bandwidth<S: Simd>(s: S, pool: &mut Pool, weights: &Weights) -> Result<f64> {
    let placement = pool.placement();
    let mut stand_in = Region::new(if weights.lines().is_empty() { STAND_IN_BYTES } else { 0 }, Pages::Huge)?;
    placement.spread(&stand_in);
    // Pages that were never written would all be one page of zeros.
    stand_in.fill(1);
    let (mut matrices, mut lines) = (Vec::new(), 0);
    for matrix in weights.matrices().chain([cast_slice(&stand_in)]) {
        if lines < MOST_LINES {
            matrices.push(matrix);
            lines += matrix.len();
        }
    }
    let on_node = |node| Vec::from_iter(matrices.iter().map(|matrix| &matrix[placement.part(node, matrix.len())]));
    let parts = Vec::from_iter((0..placement.nodes()).map(on_node));
    // Processors differ in how many streams keep their prefetchers busiest, and in whether hints help those.
    let ways = [rate::<S, 2, false>, rate::<S, 4, false>, rate::<S, 4, true>, rate::<S, 8, true>];
    Ok(ways.map(|rate| rate(s, pool, &parts)).into_iter().fold(0.0, f64::max))
}

/// Each node reads its `parts`.
fn rate<S: Simd, const STREAMS: usize, const HINTED: bool>(s: S, pool: &mut Pool, parts: &[Vec<&[Line]>]) -> f64 {
    let tasks_of = |part: &&[Line]| {
        let len = part.len() / STREAMS;
        Vec::from_iter((0..len).step_by(TASK_LINES).map(|start| start..len.min(start + TASK_LINES)))
    };
    let with_part = |parts: &Vec<_>| {
        Vec::from_iter(
            parts.iter().enumerate().flat_map(|(index, part)| tasks_of(part).into_iter().map(move |it| (index, it))),
        )
    };
    let tasks = Vec::from_iter(parts.iter().map(with_part));
    let read = |node: usize, batch: Range<usize>| {
        for (part, range) in tasks[node][batch].iter().cloned() {
            let lines = parts[node][part];
            vectorized!(s, {
                // Unlike a sum, a maximum takes no longer over bits that happen to read as subnormal.
                let mut tops = [s.zero(); STREAMS];
                for at in range {
                    for (stream, top) in tops.iter_mut().enumerate() {
                        let line = &lines[lines.len() / STREAMS * stream + at];
                        if HINTED {
                            prefetch_stream(line);
                        }
                        *top = s.max(cast(*line), *top);
                    }
                }
                black_box(tops);
            });
        }
    };
    let mut best = Duration::MAX;
    for _ in 0..PASSES {
        let start = Instant::now();
        pool.run_on_nodes(|node| tasks[node].len(), BATCH, read);
        best = best.min(start.elapsed());
    }
    let lines: usize = tasks.iter().flatten().map(|(_, range)| STREAMS * range.len()).sum();
    (lines * size_of::<Line>()) as f64 / best.max(Duration::from_nanos(1)).as_secs_f64()
}
