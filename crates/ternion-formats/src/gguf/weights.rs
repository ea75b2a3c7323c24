//! A GGUF model's tensors, as a source of named weights.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use ternion_plan::{
    Basis, DType, ExpertShape, ExpertStacks, InputPrecision, LatentShape, Layout, Matrix, Projection, Stack,
    WeightSource,
};

use super::names::{Part, TensorMap};
use super::rotations::{self, Rotations};
use super::split::{Stored, Tensors};
use super::types::Type;
use super::{blocks, ternary};
use crate::{Error, Result, Weights, rows};

/// The tensors for images and sound, those that predict further tokens, and RoPE's, which are read with the keys.
const IGNORED_PREFIXES: [&str; 7] = ["v.", "a.", "mm.", "model.vision_tower.", "mtp.", "rope_freqs.", "rope_factors_"];

pub struct Mapped {
    pub path: PathBuf,
    pub map: TensorMap,
    pub tensors: Tensors,
    pub rotations: Rotations,
    /// The names of the tensors that have been found.
    pub used: RefCell<HashSet<String>>,
}

impl Mapped {
    fn has(&self, module: &str) -> bool {
        self.tensors.contains_key(&format!("{module}.weight"))
    }

    fn stored(&self, name: &str) -> String {
        self.map.stored(name, |module| self.has(module) || self.tensors.contains_key(module))
    }

    fn find(&self, name: &str) -> Option<&Arc<Stored>> {
        self.tensors.get(name).inspect(|_| _ = self.used.borrow_mut().insert(name.into()))
    }

    fn require(&self, name: &str) -> Result<&Arc<Stored>> {
        self.find(name).ok_or_else(|| Error::file(&self.path, format_args!("tensor `{name}` is missing")))
    }

    /// A module's weights, in this shape. Axes of length one do not count.
    fn weights(&self, module: &str, shape: [usize; 3]) -> Result<&Arc<Stored>> {
        let tensor = self.require(&format!("{module}.weight"))?;
        let significant = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        if significant(&tensor.shape) != significant(&shape) || tensor.shape.last() != shape.last() {
            let found = &tensor.shape;
            let implied = significant(&shape);
            return Err(tensor.error(format_args!("has shape {found:?}, but the metadata implies {implied:?}")));
        }
        Ok(tensor)
    }

    /// A table, a router or experts. Only the embedding may be rotated.
    fn stack(&self, module: &str, shape: [usize; 3]) -> Result<Matrix> {
        let tensor = self.weights(module, shape)?;
        if self.rotations.has(tensor) && tensor.name != rotations::TABLE {
            return Err(tensor.error("is rotated, which experts and routers may not be"));
        }
        self.matrix(tensor, shape)
    }

    fn matrix(&self, tensor: &Arc<Stored>, [experts, rows, cols]: [usize; 3]) -> Result<Matrix> {
        let (layout, data) = match (float_type(tensor.dtype), blocks::format(tensor.dtype)) {
            (Some(dtype), _) => (Layout::Dense(dtype), tensor.clone() as _),
            (_, Some(affine)) => {
                let scales = self.matrix_scales(tensor, experts)?;
                (Layout::Affine(affine), blocks::as_rows(tensor.clone(), tensor.dtype, affine, [rows, cols], scales))
            }
            (None, None) if tensor.dtype == Type::I2_S => {
                return Err(tensor.error("is I2_S, which only the projections of a dense model may be"));
            }
            (None, None) => return Err(tensor.error(format_args!("is {}, which no matrix may be", tensor.dtype))),
        };
        Ok(Matrix { experts, rows, cols, layout, data })
    }

    /// One for each expert of a tensor of NVFP4, or else none.
    fn matrix_scales(&self, tensor: &Stored, experts: usize) -> Result<Vec<f32>> {
        if tensor.dtype != Type::NVFP4 {
            return Ok(Vec::new());
        }
        // Inputs are not rounded to four bits, and so need no scale.
        let [scales, _] = ["scale", "input_scale"].map(|part| self.find(&tensor.name.replace("weight", part)));
        // A family that has a name for them applies them itself.
        let scales =
            scales.filter(|it| self.map.inner.iter().all(|(_, stored)| !it.name.ends_with(&format!(".{stored}"))));
        scales.map_or(Ok(Vec::new()), |scales| floats(scales, experts))
    }

    fn linear(&self, Part { module, rows, ranges }: Part, cols: usize) -> Result<Projection> {
        let tensor = self.weights(&module, [1, rows, cols])?;
        let scale = match tensor.dtype == Type::I2_S {
            true => Some(ternary::stated_scale(tensor)?),
            // A head is never trained on inputs that are int8 by token.
            false if self.map.has_int8_inputs && module.starts_with("blk.") => ternary::shared_scale(tensor)?,
            false => None,
        };
        let picked = Vec::from_iter(ranges.iter().cloned().flatten());
        let bias = self.find(&format!("{module}.bias")).map(|bias| floats(bias, rows)).transpose()?;
        let bias = bias.map(|bias| picked.iter().map(|&row| bias[row]).collect());
        let basis = self.rotations.of(tensor, cols, self.map.tiled_heads)?;
        let Some(scale) = scale else {
            let matrix = rows::select(&self.matrix(tensor, [1, rows, cols])?, &ranges);
            return Ok(Projection { basis, ..Projection::new(matrix, bias) });
        };
        let factor = self.find(&format!("{module}.scale")).map(|factor| floats(factor, 1)).transpose()?;
        let matrix = ternary::matrix(tensor.clone(), picked, cols, scale * factor.map_or(1.0, |factor| factor[0]))?;
        Ok(Projection { basis, precision: InputPrecision::Int8, ..Projection::new(matrix, bias) })
    }
}

fn float_type(dtype: Type) -> Option<DType> {
    let floats = [(Type::F32, DType::F32), (Type::F16, DType::F16), (Type::BF16, DType::BF16)];
    floats.into_iter().find_map(|(stored, float)| (stored == dtype).then_some(float))
}

pub fn expect_float(tensor: &Stored) -> Result<DType> {
    float_type(tensor.dtype)
        .ok_or_else(|| tensor.error(format_args!("is {}, but must be F32, F16 or BF16", tensor.dtype)))
}

/// The `len` numbers of a small tensor, whatever its axes.
pub fn floats(tensor: &Stored, len: usize) -> Result<Vec<f32>> {
    let dtype = expect_float(tensor)?;
    if tensor.len != (len * dtype.size()) as u64 {
        return Err(tensor.error(format_args!("has shape {:?}, but the metadata implies {len} numbers", tensor.shape)));
    }
    tensor.read_as(dtype)
}

impl WeightSource for Mapped {
    /// A layer has a bias if the file does.
    fn projection(&self, module: &str, rows: usize, cols: usize, _: bool) -> ternion_plan::Result<Projection> {
        Ok(self.linear(self.map.locate(&self.stored(module), rows, |module| self.has(module)), cols)?)
    }

    fn embedding(&self, module: &str, rows: usize, cols: usize) -> ternion_plan::Result<Matrix> {
        Ok(self.stack(&self.stored(module), [1, rows, cols])?)
    }

    fn table_basis(&self, module: &str, cols: usize) -> ternion_plan::Result<Option<Basis>> {
        Ok(self.rotations.of(self.require(&format!("{}.weight", self.stored(module)))?, cols, None)?)
    }

    fn router(&self, module: &str, rows: usize, cols: usize) -> ternion_plan::Result<Matrix> {
        self.embedding(module, rows, cols)
    }

    fn feed_forward(&self, block: &str, hidden: usize, inner: usize, _: bool) -> ternion_plan::Result<[Projection; 3]> {
        let [gate, up, down] = self.map.feed_forward(&self.stored(block), hidden, inner, |module| self.has(module));
        Ok([self.linear(gate, hidden)?, self.linear(up, hidden)?, self.linear(down, inner)?])
    }

    fn experts(&self, block: &str, shape: ExpertShape) -> ternion_plan::Result<ExpertStacks> {
        let start = self.map.within_layer(&format!("{block}.")).map(|(start, _)| start).unwrap_or_default();
        let module = |part| format!("{start}ffn_{part}_exps");
        let count = shape.count;
        let stacks = shape.load(|part, rows, cols| {
            let own = module(["gate", "up", "down"][part]);
            let matrix = if part < 2 && self.has(&module("gate_up")) {
                let half = part * rows..(part + 1) * rows;
                rows::select(&self.stack(&module("gate_up"), [count, 2 * rows, cols])?, &[half])
            } else {
                self.stack(&own, [count, rows, cols])?
            };
            let biases =
                shape.biased.then(|| floats(self.require(&format!("{own}.bias"))?, count * rows)).transpose()?;
            Ok::<_, Error>(Stack { matrix, biases })
        });
        Ok(stacks?)
    }

    /// The first files have one matrix, as transformers does.
    fn latent_maps(&self, block: &str, shape: LatentShape) -> ternion_plan::Result<[Matrix; 2]> {
        let LatentShape { heads, latent, key, value } = shape;
        let start = self.map.within_layer(&format!("{block}.")).map(|(start, _)| start).unwrap_or_default();
        let [of_queries, of_values, whole] = ["k", "v", "kv"].map(|part| format!("{start}attn_{part}_b"));
        if !self.has(&of_queries) {
            return Ok(crate::latent::split(&self.stack(&whole, [1, heads * (key + value), latent])?, shape));
        }
        // Some have both forms.
        self.find(&format!("{whole}.weight"));
        Ok([self.stack(&of_queries, [heads, latent, key])?, self.stack(&of_values, [heads, value, latent])?])
    }

    fn convolution(&self, module: &str, channels: usize, taps: usize) -> ternion_plan::Result<Vec<f32>> {
        Ok(floats(self.weights(&self.stored(module), [1, channels, taps])?, channels * taps)?)
    }

    fn vector(&self, name: &str, len: usize) -> ternion_plan::Result<Vec<f32>> {
        let stored = self.stored(name);
        let numbers = floats(self.require(&stored)?, len)?;
        // The file has a recurrence's rates of decay, and models ask for the logarithms of their sizes.
        Ok(if stored.ends_with(".ssm_a") { numbers.iter().map(|rate| (-rate).ln()).collect() } else { numbers })
    }

    fn longs(&self, name: &str) -> ternion_plan::Result<Option<Vec<i64>>> {
        let read = |tensor: &Arc<Stored>| match tensor.dtype == Type::I64 {
            true => tensor.read_longs(),
            false => Err(tensor.error(format_args!("is {}, but must be I64", tensor.dtype))),
        };
        Ok(self.find(name).map(read).transpose()?)
    }
}

impl Weights for Mapped {
    fn gguf_map(&self) -> Option<&TensorMap> {
        Some(&self.map)
    }

    fn has_module(&self, module: &str) -> bool {
        self.has(&self.stored(module))
    }

    fn tensor(&self, name: &str, shapes: &[&[usize]]) -> Result<(Matrix, usize)> {
        let tensor = self.require(&self.stored(name))?;
        let mismatch =
            || tensor.error(format_args!("has shape {:?}, but the metadata implies {:?}", tensor.shape, shapes[0]));
        let found = shapes.iter().position(|&shape| tensor.shape == shape).ok_or_else(mismatch)?;
        let (&cols, rows) = shapes[found].split_last().unwrap_or((&1, &[]));
        Ok((self.matrix(tensor, [1, rows.iter().product(), cols])?, found))
    }

    /// Nothing but the tensors says what a layer has, so one that is left over would have changed the result.
    fn check_unused(&self) -> Result<()> {
        let has_predictor = self.tensors.keys().any(|name| name.contains(".nextn."));
        let is_ignored = |name: &str| {
            let layer = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
            let predicts_further = layer.is_some_and(|layer| layer >= self.map.layers) && has_predictor;
            let mut prefixes = IGNORED_PREFIXES.into_iter().chain(self.map.spare.iter().map(String::as_str));
            predicts_further || prefixes.any(|prefix| name.starts_with(prefix))
        };
        let unused = self.tensors.iter().filter(|(name, _)| !self.used.borrow().contains(*name) && !is_ignored(name));
        unused.min_by_key(|(name, _)| *name).map_or(Ok(()), |(_, tensor)| {
            Err(tensor.error(format_args!("has no place in the supported form of `{}`", self.map.architecture)))
        })
    }
}
