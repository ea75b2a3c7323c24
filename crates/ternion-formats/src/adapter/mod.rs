//! LoRA adapters, from PEFT, mlx-lm and llama.cpp. Each adds `scale * up(down(x))` to some of a model's projections.

mod applied;
mod gguf;
mod safetensors;
mod settings;
mod stray;

use std::ops::Range;
use std::path::Path;

use ternion_plan::Matrix;

pub use self::applied::Adapted;
pub(crate) use self::stray::MERGE;
pub use self::stray::{alone, beside_base, check, warn_if_in};
use crate::tensor::Tensor;
use crate::{Error, Result, Sources, folder, rows};

/// The name of an adapter's settings.
pub const CONFIG: &str = "adapter_config.json";
/// As PEFT saves them, as mlx-lm does, and as PEFT once did.
pub const WEIGHTS: [&str; 3] = ["adapter_model.safetensors", "adapters.safetensors", "adapter_model.bin"];
/// Far beyond any that is trained.
const MAX_RANK: usize = 4096;

/// What an adapter adds to one projection.
struct Pair {
    down: Matrix,
    up: Matrix,
    scale: f32,
}

impl Pair {
    /// That of the projection which has only these of the rows.
    fn select(self, ranges: &[Range<usize>]) -> Self {
        Self { up: rows::select(&self.up, ranges), ..self }
    }
}

/// An adapter's tensors, by the names that a model asks for. Nothing is found for a module that it leaves alone.
trait Pairs {
    fn projection(&self, module: &str, rows: usize, cols: usize) -> Result<Option<Pair>>;

    /// For the gate, the up and the down.
    fn feed_forward(&self, block: &str, hidden: usize, inner: usize) -> Result<[Option<Pair>; 3]>;

    /// Refuses a tensor that nothing has asked for.
    fn check_unused(&self) -> Result<()>;
}

/// How a model's own files name and order its weights.
#[derive(Clone, Copy)]
pub struct Base<'a> {
    /// Those of its family's safetensors.
    pub folder: &'static folder::TensorMap,
    /// Set if the model is a GGUF file.
    pub gguf: Option<&'a crate::gguf::TensorMap>,
}

/// One adapter, whose matrices stay on disk until a back end reads them.
pub struct Adapter<'a> {
    pairs: Box<dyn Pairs + 'a>,
}

impl<'a> Adapter<'a> {
    /// `path` is a folder, a safetensors file beside its settings, or a GGUF file.
    pub fn open(path: &Path, base: Base<'a>) -> Result<Self> {
        let Sources { texts, weights } = sources(path)?;
        let pairs: Box<dyn Pairs> = match texts.first() {
            Some(config) => Box::new(safetensors::Stored::open(config, &weights[0], base)?),
            None => Box::new(gguf::Stored::open(path, base)?),
        };
        Ok(Self { pairs })
    }
}

/// The files that the adapter at `path` is read from: its settings, unless it is GGUF, and its weights.
pub fn sources(path: &Path) -> Result<Sources> {
    let weights = match path.is_dir() {
        true => WEIGHTS.into_iter().map(|name| path.join(name)).find(|path| path.exists()),
        false => Some(path.into()),
    };
    let [peft, mlx, _] = WEIGHTS;
    let absent = || Error::file(path, format_args!("this is no adapter: it has neither {peft} nor {mlx}"));
    let weights = weights.ok_or_else(absent)?;
    let texts = match weights.extension().and_then(|extension| extension.to_str()) {
        Some("safetensors") => vec![weights.with_file_name(CONFIG)],
        Some("bin") => return Err(Error::file(&weights, "PyTorch weights are not supported; save it as safetensors")),
        Some(_) | None => Vec::new(),
    };
    Ok(Sources { texts, weights: vec![weights] })
}

/// The rank of a module's two tensors, each with a row for each of its outputs, if they suit its shape.
fn rank<T>([down, up]: [(&Tensor<T>, &[usize]); 2], rows: usize, cols: usize) -> Result<usize> {
    let rank = down.1.first().copied().unwrap_or(0).clamp(1, MAX_RANK);
    for ((tensor, found), fitting) in [(down, [rank, cols]), (up, [rows, rank])] {
        if found != fitting {
            let shape = &tensor.shape;
            return Err(tensor.error(format_args!(
                "has shape {shape:?}, which does not fit a projection from {cols} to {rows}; is this another model's adapter?"
            )));
        }
    }
    Ok(rank)
}

/// Refuses the first of some tensors that the model did not ask for.
fn refuse_unused<'a, T: 'a>(tensors: impl Iterator<Item = &'a Tensor<T>>) -> Result<()> {
    tensors.min_by_key(|tensor| &tensor.name).map_or(Ok(()), |tensor| {
        let problem = match tensor.name.contains("lora_") {
            true => "adapts none of this model's projections. If it is for an embedding, a router or an expert,",
            false => "would replace one of the model's own, which is not done;",
        };
        Err(tensor.error(format_args!("{problem} {MERGE}")))
    })
}
