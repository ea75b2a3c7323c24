//! `quantization_config`: which projections are ternary, and what their weights and scales mean.

use fancy_regex::{Regex, RegexBuilder};

use crate::Result;
use crate::json::Object;

const UNCONVERTED: &str = "modules_to_not_convert";
// These bound the memory and the time that patterns take.
const MAX_PATTERNS: usize = 1 << 10;
const MAX_PATTERN_BYTES: usize = 256 << 10;
const MAX_BACKTRACKS: usize = 10_000;

/// The format of a checkpoint whose `quant_method` is `bitnet`.
pub struct Ternary {
    pub(crate) class: LinearClass,
    /// That of the norm inside each projection, if they have one.
    pub(crate) norm_eps: Option<f32>,
    unconverted: Vec<ModulePattern>,
    block: Object,
}

/// What a projection's weights and its scale mean.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LinearClass {
    /// `product / weight_scale + bias`.
    BitLinear,
    /// `(product + bias) * weight_scale`.
    AutoBitLinear,
    /// `product * mean + bias`, over master weights that are rounded by their mean magnitude.
    Online,
}

impl Ternary {
    /// The format of a checkpoint that has no block to declare it. All projections but the head are of `class`.
    pub fn implied(class: LinearClass) -> Result<Self> {
        Ok(Self { class, ..Self::parse(&Object::new("".as_ref(), Default::default()))? })
    }

    pub(super) fn parse(json: &Object) -> Result<Self> {
        let is = |key, [usual, other]: [&str; 2]| {
            let is_other = json.typed(key, format_args!("`{usual}` or `{other}`"), |value| {
                (value == usual || value == other).then_some(value == other)
            });
            is_other.map(|is_other| is_other == Some(true))
        };
        let is_auto = is("linear_class", ["bitlinear", "autobitlinear"])?;
        let class = match (is_auto, is("quantization_mode", ["offline", "online"])?) {
            (false, _) => LinearClass::BitLinear,
            (true, false) => LinearClass::AutoBitLinear,
            (true, true) => LinearClass::Online,
        };
        let eps = || json.number("rms_norm_eps", 1e-30..=1.0).map(|eps| eps.unwrap_or(1e-6) as f32);
        let norm_eps = json.is_set("use_rms_norm")?.then(eps).transpose()?;

        let entries = json.strings(UNCONVERTED)?.unwrap_or_else(|| vec!["lm_head"]);
        if entries.len() > MAX_PATTERNS {
            let problem = format_args!("has more than {MAX_PATTERNS} entries; one such as `up_proj` can replace many");
            return Err(json.error(UNCONVERTED, problem));
        }
        let compile = |entry| {
            let malformed = || json.error(UNCONVERTED, format_args!("has a malformed pattern, `{entry:.60}`"));
            ModulePattern::new(entry).ok_or_else(malformed)
        };
        let unconverted = entries.into_iter().map(compile).collect::<Result<_>>()?;
        Ok(Self { class, norm_eps, unconverted, block: json.clone() })
    }

    /// Whether the linear layer `module` is ternary.
    pub(crate) fn converts(&self, module: &str) -> Result<bool> {
        for ModulePattern { entry, leading } in &self.unconverted {
            let too_slow =
                |_| self.block.error(UNCONVERTED, format_args!("has `{entry:.60}`, which is too slow to match"));
            if module.ends_with(entry) || leading.is_match(module).map_err(too_slow)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// An entry is a module's suffix, or a regular expression for its start, up to either side of a dot.
struct ModulePattern {
    entry: String,
    leading: Regex,
}

impl ModulePattern {
    fn new(entry: &str) -> Option<Self> {
        let mut leading = RegexBuilder::new(&format!(r"^(?:{entry})(?:$|\.|(?<=\.))"));
        leading.delegate_size_limit(MAX_PATTERN_BYTES).backtrack_limit(MAX_BACKTRACKS);
        Some(Self { entry: entry.into(), leading: leading.build().ok()? })
    }
}
