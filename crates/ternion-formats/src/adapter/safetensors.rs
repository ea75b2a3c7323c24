//! PEFT's and mlx-lm's adapters, whose modules have the names of the family's safetensors.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use ternion_plan::{Layout, Matrix, ScanShape};

use super::settings::Settings;
use super::{Base, Pair, Pairs, rank, refuse_unused};
use crate::folder::{PARTS, TensorMap, Tensors, read_header};
use crate::tensor::Tensor;
use crate::transpose::transpose;
use crate::{Result, rows};

/// What PEFT puts before the base model's names.
const WRAPPER: &str = "base_model.model.";
/// The ends of a module's two tensors in PEFT, and in mlx-lm.
const ENDS: [(&str, &str); 2] = [(".lora_A.weight", ".lora_a"), (".lora_B.weight", ".lora_b")];
/// Parts of the names of what a model may have, and its text need not pass through.
const BYPASSED: [&str; 6] = ["visual", "vision", "audio", "multi_modal_projector", "mtp.", "pooler."];

pub struct Stored {
    /// By mlx-lm's spelling.
    tensors: Tensors,
    settings: Settings,
    map: &'static TensorMap,
    /// See [`crate::gguf::TensorMap::tiled_heads`].
    tiled_heads: Option<ScanShape>,
}

/// A tensor's name as mlx-lm would spell it.
fn respell(name: &str) -> String {
    let name = name.strip_prefix(WRAPPER).unwrap_or(name);
    let respelled = ENDS.iter().find_map(|(peft, mlx)| Some(format!("{}{mlx}", name.strip_suffix(peft)?)));
    respelled.unwrap_or_else(|| name.into())
}

impl Stored {
    pub fn open(config: &Path, weights: &Path, base: Base<'_>) -> Result<Self> {
        let settings = Settings::read(config)?;
        let stored = read_header(weights)?.into_iter().map(|(name, tensor)| (respell(&name), tensor));
        let tensors = Tensors::new(weights, stored.collect(), base.folder);
        if tensors.iter().next().is_none() {
            return Err(tensors.error("the adapter has no tensors"));
        }
        Ok(Self { tensors, settings, map: base.folder, tiled_heads: base.gguf.and_then(|map| map.tiled_heads) })
    }

    fn has(&self, module: &str) -> bool {
        ENDS.iter().any(|(_, end)| self.tensors.has(&format!("{module}{end}")))
    }

    fn pair(&self, module: &str, rows: usize, cols: usize) -> Result<Option<Pair>> {
        if !self.has(module) {
            return Ok(None);
        }
        let [down, up] = ENDS.map(|(_, end)| self.tensors.require(&format!("{module}{end}")));
        let (down, up) = (down?, up?);
        let is_transposed = matches!(self.settings, Settings::Mlx { .. });
        let shapes = [down, up]
            .map(|it| if is_transposed { it.shape.iter().rev().copied().collect() } else { it.shape.clone() });
        let rank = rank([(down, &shapes[0]), (up, &shapes[1])], rows, cols)?;
        let matrix = |tensor: &Arc<Tensor>| -> Result<Matrix> {
            let layout = Layout::Dense(tensor.expect_float()?);
            let stored = Matrix::new(tensor.shape[0], tensor.shape[1], layout, tensor.clone());
            Ok(if is_transposed { transpose(stored) } else { stored })
        };
        let scale = self.settings.scale(respell(&down.name).trim_end_matches(ENDS[0].1), rank);
        Ok(Some(Pair { down: matrix(down)?, up: matrix(up)?, scale }))
    }
}

/// Gives `pair` the order that a GGUF file has the delta rule's value heads in. They are the last rows of the projections
/// into the rule, and the columns of the one out of it.
fn tile_heads(pair: Pair, module: &str, ScanShape { heads, key_heads, value_dim, .. }: ScanShape) -> Pair {
    let ranges = |total: usize, width: usize| -> Vec<Range<usize>> {
        let start = total - heads * width;
        let stored = (0..heads).map(|head| start + (head % key_heads * (heads / key_heads) + head / key_heads) * width);
        std::iter::once(0..start).chain(stored.map(|first| first..first + width)).collect()
    };
    match module.rsplit_once(".linear_attn.").map(|(_, name)| name) {
        Some("out_proj") => {
            let columns = ranges(pair.down.cols, value_dim);
            Pair { down: transpose(rows::select(&transpose(pair.down.clone()), &columns)), ..pair }
        }
        Some(_) => {
            let rows = ranges(pair.up.rows, if pair.up.rows == heads { 1 } else { value_dim });
            pair.select(&rows)
        }
        None => pair,
    }
}

impl Pairs for Stored {
    fn projection(&self, module: &str, rows: usize, cols: usize) -> Result<Option<Pair>> {
        let pair = self.pair(module, rows, cols)?;
        let Some(shape) = self.tiled_heads else { return Ok(pair) };
        Ok(pair.map(|pair| tile_heads(pair, module, shape)))
    }

    fn feed_forward(&self, block: &str, hidden: usize, inner: usize) -> Result<[Option<Pair>; 3]> {
        let fused = self.map.fused_feed_forward.filter(|fused| block.ends_with(fused.block));
        let split = fused.map_or(block.into(), |fused| fused.split_name(block));
        let own = |part: usize, rows, cols| self.pair(&format!("{split}.{}", PARTS[part]), rows, cols);
        let [gate, up, down] = [own(0, inner, hidden)?, own(1, inner, hidden)?, own(2, hidden, inner)?];
        let Some(fused) = fused else { return Ok([gate, up, down]) };
        let half = |first: usize| -> Result<Option<Pair>> {
            let both = self.pair(&format!("{block}.{}", fused.gate_up), 2 * inner, hidden)?;
            Ok(both.map(|both| both.select(std::slice::from_ref(&(first..first + inner)))))
        };
        let fused_down = self.pair(&format!("{block}.{}", fused.down), hidden, inner)?;
        Ok([gate.or(half(0)?), up.or(half(inner)?), down.or(fused_down)])
    }

    fn check_unused(&self) -> Result<()> {
        let unused = self.tensors.all_unused().map(|tensor| &**tensor);
        refuse_unused(unused.filter(|tensor| !BYPASSED.iter().any(|part| tensor.name.contains(part))))
    }
}
