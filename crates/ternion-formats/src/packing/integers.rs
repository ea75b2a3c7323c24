//! What a `quantization_config` says of integer weights: AWQ's, GPTQ's and compressed-tensors'. The tensors say the rest,
//! since a module may have a width and groups of its own.

use ternion_plan::Affine;

use super::{OTHER_RELEASES, expect};
use crate::Result;
use crate::json::Object;

/// A checkpoint's integer format.
#[derive(Clone, Copy, Debug)]
pub struct Integers {
    pub(crate) method: Method,
    /// The usual number of columns under one scale, if that is stated. A row's last group may be short.
    pub(crate) group: Option<usize>,
    /// Whether every zero is said to be the middle code.
    pub(crate) is_symmetric: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Awq,
    /// Its first format stores each zero less one.
    Gptq {
        has_lowered_zeros: bool,
    },
    CompressedTensors,
}

impl Integers {
    /// `None` if the block is that of another method.
    pub(super) fn parse(json: &Object, method: Option<&str>) -> Result<Option<Self>> {
        let method = match method {
            Some("awq") => {
                expect(json, "version", &["gemm"])?;
                expect(json, "format", &["gemm"])?;
                // Its other back ends only name a kernel.
                if json.string("backend")? == Some("llm-awq") {
                    return Err(
                        json.error("backend", format_args!("is `llm-awq`, which is not supported; {OTHER_RELEASES}"))
                    );
                }
                expect_bits(json, "bits", &[4])?;
                Method::Awq
            }
            Some("gptq") => {
                expect_bits(json, "bits", &[2, 3, 4, 8])?;
                if json.is_set("is_marlin_format")? {
                    return Err(json.error("is_marlin_format", format_args!("is not supported; {OTHER_RELEASES}")));
                }
                let formats = ["gptq", "gptq_v2"];
                let format = expect(json, "checkpoint_format", &formats)?.or(expect(json, "format", &formats)?);
                Method::Gptq { has_lowered_zeros: format != Some("gptq_v2") }
            }
            Some("compressed-tensors") if has_integer_group(json)? => Method::CompressedTensors,
            Some(_) | None => return Ok(None),
        };
        // A size of -1 is a whole row.
        let group = json.field::<i64>("group_size")?.and_then(|size| usize::try_from(size).ok());
        // GPTQ's `dynamic` gives some modules settings of their own.
        let is_symmetric = json.is_set("sym")? && json.get("dynamic").is_none();
        Ok(Some(Self { method, group: group.filter(|&size| size > 0), is_symmetric }))
    }
}

fn has_integer_group(json: &Object) -> Result<bool> {
    let Some(groups) = json.object("config_groups")? else { return Ok(false) };
    let mut has_one = false;
    for name in groups.keys() {
        let weights = groups.object(name)?.map(|group| group.object("weights")).transpose()?.flatten();
        let Some(weights) = weights else { continue };
        if are_integers(&weights)? {
            expect_bits(&weights, "num_bits", &Affine::BITS[1..])?;
            expect(&weights, "strategy", &["tensor", "channel", "group"])?;
            has_one = true;
        }
    }
    if has_one {
        expect(json, "format", &["pack-quantized", "int-quantized", "naive-quantized", "mixed-precision"])?;
    }
    Ok(has_one)
}

/// Whether one of compressed-tensors' descriptions of numbers is that of integers, which is its default.
pub(super) fn are_integers(numbers: &Object) -> Result<bool> {
    Ok(numbers.string("type")?.is_none_or(|kind| kind == "int"))
}

fn expect_bits(json: &Object, key: &str, known: &[usize]) -> Result<()> {
    let Some(bits) = json.field::<usize>(key)?.filter(|bits| !known.contains(bits)) else { return Ok(()) };
    Err(json.error(key, format_args!("is {bits}, but must be one of {known:?}; {OTHER_RELEASES}")))
}
