//! MLX's `quantization` block: the model's bit width and group size, and the modules that have their own.

use std::collections::HashMap;

use serde_json::Value;
use ternion_plan::Affine;

use super::expect;
use crate::Result;
use crate::json::Object;

/// The format of a checkpoint that mlx-lm quantized.
pub struct Mlx {
    /// What the top of the block says.
    pub(crate) default: Packing,
    /// The modules that it lists, by their stored names. `None` keeps one in floats.
    pub(crate) listed: HashMap<String, Option<Packing>>,
}

/// What is stated about a matrix's codes. The rest follows from its tensors' shapes.
#[derive(Clone, Copy, Default)]
pub struct Packing {
    pub bits: Option<usize>,
    pub group: Option<usize>,
}

impl Mlx {
    pub(super) fn parse(json: &Object) -> Result<Self> {
        let default = Packing::parse(json)?;
        let mut listed = HashMap::new();
        for module in json.keys() {
            if let Some(&Value::Bool(quantized)) = json.get(module) {
                listed.insert(module.into(), quantized.then_some(default));
            } else if let Ok(Some(own)) = json.object(module) {
                listed.insert(module.into(), Some(Packing::parse(&own)?));
            }
        }
        Ok(Self { default, listed })
    }
}

impl Packing {
    /// Whether a matrix whose shapes show these is as stated.
    pub fn allows(self, bits: Option<usize>, group: Option<usize>) -> bool {
        self.bits.or(bits) == bits && self.group.or(group) == group
    }

    fn parse(json: &Object) -> Result<Self> {
        if expect(json, "mode", &["affine", "mxfp4", "mxfp8", "nvfp4"])? == Some("nvfp4") {
            return Ok(Self { bits: Some(Affine::NVFP4.bits), group: Some(Affine::NVFP4.group) });
        }
        let one_of = |key, choices: &[usize]| {
            json.typed(key, format_args!("one of {choices:?}"), |value| {
                choices.iter().copied().find(|&choice| *value == choice)
            })
        };
        Ok(Self { bits: one_of("bits", &Affine::BITS)?, group: one_of("group_size", &Affine::GROUPS)? })
    }
}
