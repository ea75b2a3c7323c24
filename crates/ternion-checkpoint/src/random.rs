//! Weights for benchmarks: any shape, made as they are read.

use std::sync::Arc;

use ternion_plan::{ByteSource, DType, InputPrecision, Layout, Matrix, Projection, Result, TernaryScale, WeightSource};

/// The layout of a random matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RandomFormat {
    /// Packed ternary, with int8 inputs.
    Ternary,
    /// Dense bf16.
    Bf16,
}

/// Reproducible weights that depend only on their names and shapes, and keep activations of order one.
#[derive(Clone, Copy, Debug)]
pub struct RandomWeights {
    body: RandomFormat,
    head: RandomFormat,
}

impl RandomWeights {
    /// `head` is the format of the embedding and `lm_head`, and `body` that of every other projection.
    pub fn new(body: RandomFormat, head: RandomFormat) -> Self {
        Self { body, head }
    }
}

impl WeightSource for RandomWeights {
    fn projection(&self, module: &str, rows: usize, cols: usize, biased: bool) -> Result<Projection> {
        let format = if module == "lm_head" { self.head } else { self.body };
        let precision = match format {
            RandomFormat::Ternary => InputPrecision::Int8,
            RandomFormat::Bf16 => InputPrecision::Float,
        };
        let bias = biased.then(|| near(0.0, &format!("{module}.bias"), rows));
        Ok(Projection { matrix: matrix(format, module, rows, cols), bias, precision })
    }

    fn embedding(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        Ok(matrix(self.head, module, rows, cols))
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        Ok(near(1.0, name, len))
    }
}

/// A matrix whose weights have a root mean square of about `1 / sqrt(cols)`.
fn matrix(format: RandomFormat, name: &str, rows: usize, cols: usize) -> Matrix {
    let stream = Stream::named(name);
    let target = (cols.max(1) as f32).sqrt().recip();
    let (layout, data): (_, Arc<dyn ByteSource>) = match format {
        RandomFormat::Ternary => {
            // Code 3 loses its high bit, which leaves half of the weights at zero.
            let shape = |bits: u64| bits & !((bits << 1) & 0xaaaa_aaaa_aaaa_aaaa);
            let scale = TernaryScale { value: target * std::f32::consts::SQRT_2, inverted: false };
            (Layout::Ternary(scale), Arc::new(Generated { stream, shape }))
        }
        RandomFormat::Bf16 => {
            // Only signs and mantissas are random, so no weight is a denormal or a NaN.
            const MANTISSA_RMS: f32 = 1.53;
            const EVERY_LANE: u64 = 0x0001_0001_0001_0001;
            let exponent = (127.0 + (target / MANTISSA_RMS).log2().round()) as u64;
            let shape = move |bits: u64| bits & (0x807f * EVERY_LANE) | ((exponent << 7) * EVERY_LANE);
            (Layout::Dense(DType::BF16), Arc::new(Generated { stream, shape }))
        }
    };
    Matrix { experts: 1, rows, cols, layout, data }
}

/// Numbers within 0.1 of `centre`.
fn near(centre: f32, name: &str, len: usize) -> Vec<f32> {
    let stream = Stream::named(name);
    (0..len as u64).map(|index| centre + 0.1 * f32::from(stream.word(index) as i16) / 32768.0).collect()
}

/// SplitMix64, whose state is a counter, so that any word can be had without those before it.
#[derive(Clone, Copy)]
struct Stream(u64);

impl Stream {
    fn named(name: &str) -> Self {
        name.bytes().fold(Self(1), |stream, byte| Self(stream.word(byte.into())))
    }

    fn word(self, index: u64) -> u64 {
        let state = self.0.wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        state ^ (state >> 31)
    }
}

/// The words of `stream`, each made into eight bytes of valid weights by `shape`.
struct Generated<F> {
    stream: Stream,
    shape: F,
}

impl<F: Fn(u64) -> u64 + Send + Sync> ByteSource for Generated<F> {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let word = |index| (self.shape)(self.stream.word(index)).to_le_bytes();
        let skipped = (offset % 8) as usize;
        let (lead, aligned) = out.split_at_mut(((8 - skipped) % 8).min(out.len()));
        lead.copy_from_slice(&word(offset / 8)[skipped..][..lead.len()]);

        let first = offset.div_ceil(8);
        let (words, tail) = aligned.as_chunks_mut();
        for (index, bytes) in words.iter_mut().enumerate() {
            *bytes = word(first + index as u64);
        }
        tail.copy_from_slice(&word(first + words.len() as u64)[..tail.len()]);
        Ok(())
    }
}
