//! The families, and which of them a checkpoint belongs to.

use std::collections::BTreeSet;

use ternion_formats::Result;
use ternion_formats::json::Object;

use crate::families::*;
use crate::family::{Family, GgufForm};
use crate::gguf::{ARCHITECTURE, Metadata};

/// Their order does not matter. Of those that share a name, one that claims a checkpoint wins over one with no test.
static FAMILIES: &[&Family] = &[
    &bert::FAMILY,
    &bitnet::FAMILY,
    &bitnet::ONE_BIT_LLM,
    &deepseek_v2::FAMILY,
    &deepseek_v3::FAMILY,
    &embedding_gemma2::FAMILY,
    &gemma2::FAMILY,
    &gemma3::FAMILY,
    &gemma3::EMBEDDING,
    &gemma4::FAMILY,
    &gemma4::UNIFIED,
    &glm4::FAMILY,
    &glm4_moe::FAMILY,
    &glm4_moe_lite::FAMILY,
    &gpt2::FAMILY,
    &gpt_oss::FAMILY,
    &granite::FAMILY,
    &granitemoe::FAMILY,
    &granitemoehybrid::FAMILY,
    &inkling::FAMILY,
    &lfm2::FAMILY,
    &lfm2::WITH_EXPERTS,
    &llama::FAMILY,
    &llama::BESIDE_TOWER,
    &mamba2::FAMILY,
    &maple::FAMILY,
    &minimax_m2::FAMILY,
    &minimax_m2::FIRST_RELEASE,
    &ministral3::FAMILY,
    &mistral::FAMILY,
    &mistral4::FAMILY,
    &mixtral::FAMILY,
    &modernbert::FAMILY,
    &mpnet::FAMILY,
    &muse_glimmer::FAMILY,
    &nemotron_h::FAMILY,
    &nomic_bert::FAMILY,
    &olmo2::FAMILY,
    &olmo2::OLMO3,
    &phi3::FAMILY,
    &qwen2::FAMILY,
    &qwen2_moe::FAMILY,
    &qwen3::FAMILY,
    &qwen3::BESIDE_TOWER,
    &qwen3_5::FAMILY,
    &qwen3_5::WITH_EXPERTS,
    &qwen3_moe::FAMILY,
    &qwen3_moe::BESIDE_TOWER,
    &qwen3_next::FAMILY,
    &qwen4::FAMILY,
    &qwen4::FLASH_NEXT,
    &qwen4::WITH_EXPERTS,
    &roberta::FAMILY,
    &smollm3::FAMILY,
];

/// Models whose names are near those of a family, and whose attention is not: as transformers and GGUF call them, and as people do.
const UNSUPPORTED: [(&[&str], &str); 4] = [
    (&["deepseek_v32", "deepseek32"], "DeepSeek V3.2"),
    (&["deepseek_v4", "deepseek4", "deepseek_v41", "deepseek41"], "DeepSeek V4"),
    (&["glm_moe_dsa", "glm-dsa", "glm5_next", "glm5-next"], "GLM-5"),
    (&["minimax", "minimax_m1", "minimax_text_01", "minimax-01"], "MiniMax-01 or M1"),
];

/// The family of a `config.json`.
pub fn of_config(file: &Object) -> Result<&'static Family> {
    if file.get("model_type").is_none()
        && let Some(classes) = file.strings("architectures")?
        && let Some(family) = FAMILIES.iter().find(|family| family.class.is_some_and(|class| classes.contains(&class)))
    {
        return Ok(family);
    }
    let entries = FAMILIES.iter().map(|&family| {
        let claim = family.claims.map(|claims| move || claims(file));
        (family, family.model_types, claim)
    });
    find(file, "model_type", entries)
}

/// The family of a GGUF file, which is refused if it has a key that the family would ignore to its harm.
pub fn of_gguf(file: &Metadata<'_>) -> Result<(&'static Family, &'static GgufForm)> {
    let entries = FAMILIES.iter().filter_map(|&family| {
        let form = family.gguf.as_ref()?;
        Some(((family, form), form.architectures, form.claims.map(|claims| move || claims(file))))
    });
    let (family, form) = find(file.entries, ARCHITECTURE, entries)?;
    file.refuse_other_keys(form.keys).map(|()| (family, form))
}

/// Whether a family reads the draft heads of GGUF files that have this `architecture`.
pub fn has_draft_head(architecture: &str) -> bool {
    let mut forms = FAMILIES.iter().filter_map(|family| family.gguf.as_ref());
    forms.any(|form| form.has_draft_head && form.architectures.contains(&architecture))
}

/// Picks by the name under `key`. Each entry has its names, and perhaps a further test.
fn find<T>(
    source: &Object,
    key: &str,
    entries: impl Iterator<Item = (T, &'static [&'static str], Option<impl Fn() -> Result<bool>>)>,
) -> Result<T> {
    let name = source.string(key)?.ok_or_else(|| source.missing(key))?;
    let mut known = BTreeSet::<&str>::new();
    let mut unconditional = None;
    for (entry, names, claims) in entries {
        known.extend(names);
        match claims {
            _ if !names.contains(&name) => {}
            Some(claims) if claims()? => return Ok(entry),
            Some(_) => {}
            None => unconditional = Some(entry),
        }
    }
    unconditional.ok_or_else(|| {
        if let Some((_, model)) = UNSUPPORTED.iter().find(|(names, _)| names.contains(&name)) {
            return source.error(key, format_args!("is `{name}`: this is {model}, which is not supported"));
        }
        let name = format!("{name:.100}");
        let likeness = |other: &&str| strsim::jaro_winkler(&name.to_lowercase(), other);
        let nearest = known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default();
        source.error(
            key,
            format_args!("is `{name}`, which is not supported; the nearest that is supported is `{nearest}`"),
        )
    })
}

#[test]
fn no_two_families_take_a_name_unconditionally() {
    let types = FAMILIES.iter().filter(|family| family.claims.is_none()).flat_map(|family| family.model_types);
    let forms = FAMILIES.iter().filter_map(|family| family.gguf.as_ref()).filter(|form| form.claims.is_none());
    for names in [Vec::from_iter(types), Vec::from_iter(forms.flat_map(|form| form.architectures))] {
        assert_eq!(BTreeSet::from_iter(&names).len(), names.len(), "{names:?}");
    }
}
