//! Corrects what Microsoft's converter writes for BitNet b1.58 2B4T.

use super::Conventions;
use super::vocabulary::Vocabulary;
use crate::Result;
use crate::json::Object;

const TURN_END: &str = "<|eot_id|>";
/// Only the converter's template has this label. The model never saw it, and does not stop after it.
const WRONG_LABEL: &str = "BITNETAssistant";
/// The layout of the model's own `tokenizer_config.json`.
const TEMPLATE: &str = "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}\
                        <|eot_id|>{% endfor %}{% if add_generation_prompt %}Assistant: {% endif %}";

pub fn repair(metadata: &Object, vocabulary: &Vocabulary, conventions: &mut Conventions) -> Result<()> {
    if !matches!(metadata.string("general.architecture")?, Some("bitnet-b1.58" | "bitnet-25")) {
        return Ok(());
    }
    if conventions.pre_tokenizer.is_none() {
        tracing::info!("this BitNet file names no pre-tokenizer; using Llama 3's");
        conventions.pre_tokenizer = Some("llama-bpe");
    }
    if let Some(token) = vocabulary.find(TURN_END).filter(|token| !conventions.stop_tokens.contains(&token.id)) {
        tracing::info!("this BitNet file lacks the stop token that ends a turn; adding {TURN_END}, id {}", token.id);
        conventions.stop_tokens.push(token.id);
    }
    if matches!(conventions.chat_template, Ok(Some(source)) if source.contains(WRONG_LABEL)) {
        tracing::info!("this BitNet file has the wrong chat template; using the one that the model was trained with");
        conventions.chat_template = Ok(Some(TEMPLATE));
    }
    Ok(())
}
