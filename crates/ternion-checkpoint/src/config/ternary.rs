//! `quantization_config`: which projections are ternary, and what their scales mean.

use fancy_regex::Regex;

use crate::Result;
use crate::json::Object;

/// The format of a checkpoint whose `quant_method` is `bitnet`.
pub struct Ternary {
    pub class: LinearClass,
    unconverted: Vec<ModulePattern>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LinearClass {
    /// `product / weight_scale + bias`.
    BitLinear,
    /// `(product + bias) * weight_scale`.
    AutoBitLinear,
}

impl Ternary {
    pub(super) fn parse(json: &Object) -> Result<Self> {
        let class = json.typed("linear_class", "`bitlinear` or `autobitlinear`", |value| match value.as_str()? {
            "bitlinear" => Some(LinearClass::BitLinear),
            "autobitlinear" => Some(LinearClass::AutoBitLinear),
            _ => None,
        })?;
        let class = class.unwrap_or(LinearClass::BitLinear);
        let mode = json.typed("quantization_mode", "`offline` or `online`", |value| {
            value.as_str().filter(|mode| matches!(*mode, "offline" | "online"))
        })?;
        // `bitlinear` is packed whatever the mode says.
        if mode == Some("online") && class == LinearClass::AutoBitLinear {
            let problem = "is `online`, which is not supported yet; use the model's packed (`offline`) release";
            return Err(json.error("quantization_mode", problem));
        }
        if json.is_set("use_rms_norm")? {
            return Err(json.error("use_rms_norm", "is true; a norm inside each projection is not supported yet"));
        }

        let key = "modules_to_not_convert";
        let compile = |entry: &str| {
            ModulePattern::new(entry).ok_or_else(|| json.error(key, format_args!("has a malformed pattern, `{entry}`")))
        };
        let entries = json.strings(key)?.unwrap_or_else(|| vec!["lm_head"]);
        Ok(Self { class, unconverted: entries.into_iter().map(compile).collect::<Result<_>>()? })
    }

    /// Whether the linear layer `module` is ternary.
    pub fn converts(&self, module: &str) -> bool {
        !self.unconverted.iter().any(|pattern| pattern.matches(module))
    }
}

/// An entry is a module's suffix, or a regular expression for its leading components.
struct ModulePattern {
    suffix: String,
    leading: Regex,
}

impl ModulePattern {
    fn new(entry: &str) -> Option<Self> {
        Some(Self { suffix: entry.into(), leading: Regex::new(&format!("^(?:{entry})$")).ok()? })
    }

    fn matches(&self, module: &str) -> bool {
        let mut ends = module.match_indices('.').flat_map(|(dot, _)| [dot, dot + 1]).chain([module.len()]);
        module.ends_with(&self.suffix) || ends.any(|end| self.leading.is_match(&module[..end]).unwrap_or(false))
    }
}
