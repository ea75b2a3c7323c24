//! What a `quantization_config` says of FP8 weights, in the spellings of transformers, compressed-tensors and ModelOpt.
//! The tensors say the rest: which modules are FP8, and whether a scale is a matrix's, a row's or a block's.

use fancy_regex::Regex;
use ternion_plan::Fp8;

use super::integers::are_integers;
use super::{OTHER_RELEASES, expect};
use crate::Result;
use crate::json::Object;

/// The FP8 schemes of a checkpoint.
#[derive(Default)]
pub struct Fp8Schemes {
    /// For the modules that a pattern names.
    named: Vec<(Regex, Scheme)>,
    others: Option<Scheme>,
}

/// How some modules were quantized.
#[derive(Clone, Copy)]
pub struct Scheme {
    /// The rows and the columns under one scale, if it is neither a matrix's nor a row's.
    pub block: [usize; 2],
    /// See [`Fp8::rounds_input`].
    pub rounds_input: bool,
}

impl Scheme {
    pub const USUAL_BLOCK: [usize; 2] = [Fp8::BLOCK; 2];

    fn read(json: &Object, block_key: &str, rounds_input: bool) -> Result<Self> {
        let block: [usize; 2] = json.field(block_key)?.unwrap_or(Self::USUAL_BLOCK);
        if block != [1, 32] && (block.contains(&0) || !block[1].is_multiple_of(Fp8::BLOCK)) {
            let problem =
                format_args!("is {block:?}, but a block's columns must be a multiple of 128; {OTHER_RELEASES}");
            return Err(json.error(block_key, problem));
        }
        // MXFP8 is known by its tensors.
        Ok(Self { block: if block == [1, 32] { Self::USUAL_BLOCK } else { block }, rounds_input })
    }
}

impl Fp8Schemes {
    /// `None` if the block is that of another method.
    pub(super) fn parse(json: &Object, method: Option<&str>) -> Result<Option<Self>> {
        let everywhere = |scheme| Self { named: Vec::new(), others: Some(scheme) };
        Ok(Some(match method {
            Some("fp8" | "fbgemm_fp8" | "mxfp8") => {
                expect(json, "fmt", &["e4m3"])?;
                expect(json, "expert_dtype", &["fp8"])?;
                expect(json, "activation_scheme", &["dynamic", "static"])?;
                everywhere(Scheme::read(json, "weight_block_size", true)?)
            }
            Some("compressed-tensors") => Self::of_groups(json)?,
            // Earlier versions of ModelOpt name no method.
            Some("modelopt") | None if json.mentions("quant_algo") => {
                let known = [
                    "FP8",
                    "FP8_PER_CHANNEL_PER_TOKEN",
                    "FP8_PB_WO",
                    "MXFP8",
                    "NVFP4",
                    "W4A16_NVFP4",
                    "MIXED_PRECISION",
                ];
                let algorithm = expect(json, "quant_algo", &known)?;
                everywhere(Scheme { block: Scheme::USUAL_BLOCK, rounds_input: algorithm != Some("FP8_PB_WO") })
            }
            Some("modelopt") => Self::of_groups(json)?,
            Some(_) | None => return Ok(None),
        }))
    }

    fn of_groups(json: &Object) -> Result<Self> {
        if json.object("transform_config")?.is_some_and(|transforms| transforms.keys().next().is_some()) {
            return Err(json.error("transform_config", format_args!("is not supported; {OTHER_RELEASES}")));
        }
        let groups = json.object("config_groups")?.ok_or_else(|| json.missing("config_groups"))?;
        let mut schemes = Self::default();
        for name in groups.keys() {
            let Some(group) = groups.object(name)? else { continue };
            let Some(weights) = group.object("weights")? else { continue };
            // The tensors say all about floats in small groups.
            if are_integers(&weights)? || matches!(weights.field("group_size")?, Some(16_i64 | 32)) {
                continue;
            }
            if !is_fp8(&weights)? {
                return Err(group.error(
                    "weights",
                    format_args!("are not integers, 8-bit floats, NVFP4 or MXFP4; {OTHER_RELEASES}"),
                ));
            }
            expect(&weights, "strategy", &["tensor", "channel", "block"])?;
            let rounds_input = group.object("input_activations")?.as_ref().map(is_fp8).transpose()? == Some(true);
            let scheme = Scheme::read(&weights, "block_structure", rounds_input)?;
            for target in group.strings("targets")?.unwrap_or(vec!["Linear"]) {
                // A target is a class, a module's name, or a pattern for the start of one.
                if target.starts_with(char::is_uppercase) {
                    schemes.others.get_or_insert(scheme);
                    continue;
                }
                let pattern = target
                    .strip_prefix("re:")
                    .map_or_else(|| format!("{}$", fancy_regex::escape(target)), str::to_owned);
                let unreadable = |why| group.error("targets", format_args!("has a pattern that cannot be read: {why}"));
                schemes.named.push((Regex::new(&format!("^(?:{pattern})")).map_err(unreadable)?, scheme));
            }
        }
        Ok(schemes)
    }

    /// That of a module, by its stored name.
    pub(crate) fn of(&self, module: &str) -> Option<Scheme> {
        self.named
            .iter()
            .find(|(pattern, _)| pattern.is_match(module).unwrap_or(false))
            .map(|&(_, scheme)| scheme)
            .or(self.others)
    }
}

fn is_fp8(numbers: &Object) -> Result<bool> {
    Ok(numbers.string("type")? == Some("float") && numbers.field("num_bits")?.unwrap_or(8) == 8)
}
