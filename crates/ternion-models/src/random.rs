//! Weights for benchmarks: any shape, made as they are read.

use std::sync::Arc;

use ternion_formats::folder::PARTS;
use ternion_formats::{Bits, Weights, group_for, lazy};
use ternion_plan::{
    Affine, ByteSource, DType, Error, ExpertShape, ExpertStacks, Fp8, InputPrecision, LatentShape, Layout, Matrix,
    Projection, Result, Stack, TernaryScale, WeightSource,
};

/// Random attention averages its tokens, and random recurrences do too. At full strength that makes the tokens alike
/// after some layers, and routers then send them all to the same experts.
const MIXER_GAIN: f32 = 0.125;

/// The layout of a random matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RandomFormat {
    /// Packed ternary, with int8 inputs.
    Ternary,
    /// What [`ternion_formats::Quantizer`] makes of bf16.
    Affine(Bits),
    /// E4M3 with a scale for each row, and inputs that may be rounded to it too.
    Fp8,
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

impl Weights for RandomWeights {}

impl WeightSource for RandomWeights {
    fn projection(&self, module: &str, rows: usize, cols: usize, biased: bool) -> Result<Projection> {
        let format = if module == "lm_head" { self.head } else { self.body };
        let precision = match format {
            RandomFormat::Ternary => InputPrecision::Int8,
            RandomFormat::Affine(_) | RandomFormat::Fp8 | RandomFormat::Bf16 => InputPrecision::Float,
        };
        let gain =
            if [".o_proj", ".out_proj", ".wo_ud"].iter().any(|end| module.ends_with(end)) { MIXER_GAIN } else { 1.0 };
        let bias = biased.then(|| near(0.0, &format!("{module}.bias"), rows).iter().map(|bias| gain * bias).collect());
        Ok(Projection { precision, ..Projection::new(matrix(format, module, rows, cols, gain), bias) })
    }

    fn embedding(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        Ok(matrix(self.head, module, rows, cols, 1.0))
    }

    fn router(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        let format = match self.body {
            RandomFormat::Affine(_) => RandomFormat::Affine(Bits::Eight),
            RandomFormat::Ternary | RandomFormat::Fp8 | RandomFormat::Bf16 => RandomFormat::Bf16,
        };
        Ok(matrix(format, module, rows, cols, 1.0))
    }

    fn feed_forward(&self, block: &str, hidden: usize, inner: usize, biased: bool) -> Result<[Projection; 3]> {
        let part = |part, rows, cols| self.projection(&format!("{block}.{part}"), rows, cols, biased);
        Ok([part("gate_proj", inner, hidden)?, part("up_proj", inner, hidden)?, part("down_proj", hidden, inner)?])
    }

    fn experts(&self, block: &str, shape: ExpertShape) -> Result<ExpertStacks> {
        if self.body == RandomFormat::Ternary {
            return Err(Error::Invalid(
                "random experts cannot be ternary; choose 4bit, 8bit, fp8 or bf16 weights".into(),
            ));
        }
        // A generator has no end, so a stack only reads further.
        shape.load(|part, rows, cols| {
            let module = format!("{block}.experts.{}", PARTS[part]);
            let matrix = Matrix { experts: shape.count, ..matrix(self.body, &module, rows, cols, 1.0) };
            Ok(Stack { matrix, biases: shape.biased.then(|| near(0.0, &module, shape.count * rows)) })
        })
    }

    fn latent_maps(&self, block: &str, shape: LatentShape) -> Result<[Matrix; 2]> {
        // No back end has a stack of ternary matrices.
        let format = if self.body == RandomFormat::Ternary { RandomFormat::Bf16 } else { self.body };
        let LatentShape { heads, latent, key, value } = shape;
        let gain = (key as f32 / latent as f32).sqrt();
        let of_queries = matrix(format, &format!("{block}.embed_q"), latent, key, gain);
        let of_values = matrix(format, &format!("{block}.unembed_out"), value, latent, 1.0);
        Ok([of_queries, of_values].map(|matrix| Matrix { experts: heads, ..matrix }))
    }

    fn convolution(&self, module: &str, channels: usize, taps: usize) -> Result<Vec<f32>> {
        Ok(near(0.0, module, channels * taps).iter().map(|weight| 10.0 * weight).collect())
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        Ok(near(if name.ends_with(".bias") { 0.0 } else { 1.0 }, name, len))
    }
}

/// A matrix whose weights have a root mean square of about `gain / sqrt(cols)`.
fn matrix(format: RandomFormat, name: &str, rows: usize, cols: usize, gain: f32) -> Matrix {
    let stream = Stream::named(name);
    let target = gain / (cols.max(1) as f32).sqrt();
    let (layout, data): (_, Arc<dyn ByteSource>) = match (format, group_for(cols)) {
        (RandomFormat::Ternary, _) => {
            // Code 3 loses its high bit, which leaves half of the weights at zero.
            let shape = |bits: u64| bits & !((bits << 1) & 0xaaaa_aaaa_aaaa_aaaa);
            let scale = TernaryScale { value: target * std::f32::consts::SQRT_2, inverted: false };
            (Layout::Ternary(scale), Arc::new(Generated { stream, shape }))
        }
        (RandomFormat::Affine(bits), Some(group)) => {
            let affine = Affine::plain(bits as usize, group, DType::BF16);
            (Layout::Affine(affine), affine_rows(stream, affine, cols, target))
        }
        (RandomFormat::Fp8, _) => {
            // Magnitudes lie from 16 to 240, over four exponents, so none is a denormal or a NaN.
            const CODE_RMS: f32 = 108.0;
            const EVERY_LANE: u64 = 0x0101_0101_0101_0101;
            let shape = |bits: u64| (bits & (0x9f * EVERY_LANE)) + 0x58 * EVERY_LANE;
            let fp8 = Fp8 { blocked: false, rounds_input: true };
            (
                Layout::Fp8(fp8),
                with_tails(Generated { stream, shape }, fp8.row_bytes(cols), (target / CODE_RMS).to_le_bytes().into()),
            )
        }
        (RandomFormat::Bf16, _) | (RandomFormat::Affine(_), None) => {
            // Only signs and mantissas are random, so no weight is a denormal or a NaN.
            const MANTISSA_RMS: f32 = 1.53;
            const EVERY_LANE: u64 = 0x0001_0001_0001_0001;
            let exponent = (127.0 + (target / MANTISSA_RMS).log2().round()) as u64;
            let shape = move |bits: u64| bits & (0x807f * EVERY_LANE) | ((exponent << 7) * EVERY_LANE);
            (Layout::Dense(DType::BF16), Arc::new(Generated { stream, shape }))
        }
    };
    Matrix::new(rows, cols, layout, data)
}

/// Uniform codes. The scale is a power of two, so that the bias that centres them is exact in bf16.
fn affine_rows(stream: Stream, affine: Affine, cols: usize, target: f32) -> Arc<dyn ByteSource> {
    let levels = f64::from(1 << affine.bits);
    let scale = (f64::from(target) * 12f64.sqrt() / levels).log2().round().exp2();
    let [scales, biases] = [scale, -scale * (levels - 1.0) / 2.0].map(|number| vec![number; cols / affine.group]);
    let tail = affine.scales.encode(&[scales, biases].concat());
    with_tails(Generated { stream, shape: |bits| bits }, affine.row_bytes(cols), tail)
}

/// Rows of `codes` that all end in `tail`.
fn with_tails(codes: impl ByteSource + 'static, row_bytes: usize, tail: Vec<u8>) -> Arc<dyn ByteSource> {
    lazy::by_rows(row_bytes, move |first, out| {
        codes.read_at(first * row_bytes as u64, out)?;
        out.chunks_mut(row_bytes).for_each(|row| row[row_bytes - tail.len()..].copy_from_slice(&tail));
        Ok(())
    })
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
        split_mix(self.0, index)
    }
}

/// The word at `index` of SplitMix64 from this `seed`.
pub(crate) fn split_mix(seed: u64, index: u64) -> u64 {
    let state = seed.wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ (state >> 31)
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
