//! What a model is wanted for, and so what rules it out before its weights are downloaded.

use std::path::Path;

use bytesize::ByteSize;
use ternion_formats::gguf::Header;
use ternion_formats::json::Object;
use ternion_formats::packing::Quantization;
use ternion_formats::{Bits, file};

use crate::{Error, Result};

/// What the caller can run. Each function refuses a model that it cannot.
#[derive(Clone, Copy)]
pub struct Checks {
    /// Of the `config.json` of a model to be run. It gives the packing of the weights.
    pub config: fn(&Object) -> ternion_formats::Result<Quantization>,
    /// Of the `config.json` of a model to be converted.
    pub conversion: fn(&Object) -> ternion_formats::Result<()>,
    /// Of the header of a GGUF model's first part.
    pub gguf: fn(&Header) -> ternion_formats::Result<()>,
    /// Whether the draft head with this header is of a kind that runs.
    pub runs_head: fn(&Header) -> bool,
    /// Of the header of an mmproj file.
    pub mmproj: fn(&Header) -> ternion_formats::Result<()>,
}

/// What a model is wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// To be loaded.
    Run {
        /// The most bytes that its weights may take.
        memory: u64,
        /// What its floats will be quantized to.
        quantize: Option<Bits>,
        /// Whether a draft head that is published beside it is wanted too.
        draft_head: bool,
        /// Likewise for a vision tower.
        mmproj: bool,
    },
    /// To be in the cache. An older copy is then no answer to a failure.
    Pull,
    /// To be written out quantized.
    Convert,
    /// To adapt another model.
    Adapt,
    /// To be sized. Its weights are only their headers, so the cache must be one that is thrown away.
    Outline,
}

impl Purpose {
    pub(super) fn wants_draft_head(self) -> bool {
        matches!(self, Self::Run { draft_head: true, .. } | Self::Pull | Self::Outline)
    }

    pub(super) fn wants_mmproj(self) -> bool {
        matches!(self, Self::Run { mmproj: true, .. } | Self::Pull | Self::Outline)
    }

    /// Whether this copy in the cache will do if the hub fails.
    pub(super) fn can_make_do_with(self, checks: Checks, copy: &Path) -> bool {
        match self {
            Self::Pull => false,
            Self::Adapt => true,
            Self::Run { .. } if copy.is_file() => true,
            Self::Run { .. } | Self::Convert | Self::Outline => {
                self.check_config(checks, &copy.join(file::CONFIG)).is_ok()
            }
        }
    }

    /// Refuses what the configuration of a safetensors model rules out.
    pub(super) fn check_config(self, checks: Checks, path: &Path) -> Result<()> {
        let config = Object::read(path)?;
        Ok(match self {
            Self::Run { .. } | Self::Pull | Self::Adapt | Self::Outline => (checks.config)(&config).map(drop),
            Self::Convert => (checks.conversion)(&config),
        }?)
    }

    /// Refuses safetensors files of `bytes` that cannot fit, whatever their tensors are.
    pub(super) fn check_safetensors(self, checks: Checks, model: &str, config: &Path, bytes: u64) -> Result<()> {
        let Self::Run { memory, quantize, .. } = self else { return Ok(()) };
        let json = Object::read(config)?;
        let packing = (checks.config)(&json)?;
        let text = json.text_part()?;
        let dtype = [&text, &json].into_iter().find_map(|json| json.get("dtype").or(json.get("torch_dtype")));
        let float_bits = if dtype.is_some_and(|dtype| dtype == "bfloat16" || dtype == "float16") { 16 } else { 32 };
        let kept_bits = match quantize {
            // Ternary weights may be stored as floats.
            _ if packing.ternary.is_some() => 2,
            Some(bits) if !packing.is_packed() => bits as u64,
            Some(_) | None => float_bits,
        };
        // The files may also hold a vision tower, or a second copy of a tied head.
        fit(model, bytes / float_bits * kept_bits / 3 * 2, memory)
    }

    /// Refuses the parts of a GGUF model if they cannot fit.
    pub(super) fn check_gguf(self, model: &str, parts: &[Header]) -> Result<()> {
        let Self::Run { memory, quantize, .. } = self else { return Ok(()) };
        let loaded = parts.iter().flat_map(|part| &part.tensors).map(|tensor| {
            let weights = tensor.shape.iter().fold(1, |product, &size| (size as u64).saturating_mul(product));
            let is_float = tensor.len / 2 >= weights;
            quantize.filter(|_| is_float).map_or(tensor.len, |bits| weights / 8 * bits as u64)
        });
        // Layers for multi-token prediction may be left out.
        fit(model, loaded.fold(0, u64::saturating_add) / 10 * 9, memory)
    }
}

fn fit(model: &str, least: u64, memory: u64) -> Result<()> {
    if least > memory {
        let [least, memory] = [least, memory].map(|bytes| ByteSize(bytes).display().si());
        return Err(Error::TooLarge(format!(
            "{model} was not downloaded: its weights need over {least} of memory, and the device or --max-memory \
             allows {memory}; choose a smaller model or quantization"
        )));
    }
    Ok(())
}
