//! llama.cpp's adapters, whose modules have the names and the order of rows of their base's GGUF file.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ternion_plan::{Layout, Matrix};

use super::{Base, MERGE, Pair, Pairs, rank, refuse_unused};
use crate::gguf::{self, Part, TensorMap, Tensors};
use crate::packing::expect;
use crate::{Error, Result};

const ENDS: [&str; 2] = [".weight.lora_a", ".weight.lora_b"];

pub struct Stored<'a> {
    path: PathBuf,
    tensors: Tensors,
    map: &'a TensorMap,
    /// Over the rank, it is the scale. Zero stands for a scale of one.
    alpha: f32,
    used: RefCell<HashSet<String>>,
}

impl<'a> Stored<'a> {
    pub fn open(path: &Path, base: Base<'a>) -> Result<Self> {
        let (metadata, tensors, _) = gguf::read_parts(path)?;
        if metadata.string("general.type")? != Some("adapter") || tensors.is_empty() {
            return Err(Error::file(path, "this GGUF file is no adapter"));
        }
        expect(&metadata, "adapter.type", &["lora"])?;
        if let Some(key) = metadata.keys().find(|key| key.starts_with("adapter.alora.")) {
            return Err(metadata.error(key, format_args!("is not applied; {MERGE}")));
        }
        let Some(map) = base.gguf else {
            return Err(Error::file(path, "a GGUF adapter needs its base model as GGUF too; PEFT's form fits any"));
        };
        let key = "general.architecture";
        if let Some(own) = metadata.string(key)?.filter(|&own| own != map.architecture) {
            return Err(metadata.error(key, format_args!("is `{own:.100}`, but the model's is `{}`", map.architecture)));
        }
        let alpha = metadata.number("adapter.lora.alpha", -1e9..=1e9)?.unwrap_or(0.0) as f32;
        Ok(Self { path: path.into(), tensors, map, alpha, used: RefCell::default() })
    }

    fn has(&self, module: &str) -> bool {
        ENDS.iter().any(|end| self.tensors.contains_key(&format!("{module}{end}")))
    }

    fn pair(&self, Part { module, rows, ranges }: Part, cols: usize) -> Result<Option<Pair>> {
        if !self.has(&module) {
            return Ok(None);
        }
        let [down, up] = ENDS.map(|end| {
            let name = format!("{module}{end}");
            self.used.borrow_mut().insert(name.clone());
            self.tensors.get(&name).ok_or_else(|| Error::file(&self.path, format_args!("tensor `{name}` is missing")))
        });
        let (down, up) = (down?, up?);
        let rank = rank([(down, &down.shape), (up, &up.shape)], rows, cols)?;
        let matrix = |tensor: &Arc<gguf::Stored>| -> Result<Matrix> {
            let layout = Layout::Dense(gguf::expect_float(tensor)?);
            Ok(Matrix::new(tensor.shape[0], tensor.shape[1], layout, tensor.clone()))
        };
        let scale = if self.alpha == 0.0 { 1.0 } else { self.alpha / rank as f32 };
        Ok(Some(Pair { down: matrix(down)?, up: matrix(up)?, scale }.select(&ranges)))
    }
}

impl Pairs for Stored<'_> {
    fn projection(&self, module: &str, rows: usize, cols: usize) -> Result<Option<Pair>> {
        let has = |module: &str| self.has(module);
        self.pair(self.map.locate(&self.map.stored(module, has), rows, has), cols)
    }

    fn feed_forward(&self, block: &str, hidden: usize, inner: usize) -> Result<[Option<Pair>; 3]> {
        let has = |module: &str| self.has(module);
        let [gate, up, down] = self.map.feed_forward(&self.map.stored(block, has), hidden, inner, has);
        Ok([self.pair(gate, hidden)?, self.pair(up, hidden)?, self.pair(down, inner)?])
    }

    fn check_unused(&self) -> Result<()> {
        let used = self.used.borrow();
        refuse_unused(self.tensors.values().map(|tensor| &**tensor).filter(|tensor| !used.contains(&tensor.name)))
    }
}
