//! `/tokenize`, `/detokenize` and `/tokenizer_info`, with vLLM's fields.

use serde::Serialize;
use serde_json::{Value, json};

use super::{Route, prompts};
use crate::read::{Field, Fields, settings};
use crate::{Api, ApiError, Result};

/// One token can spell hundreds of bytes.
const MAX_TEXT_BYTES: usize = 32 << 20;

/// As a tree of values, each token would take 72 bytes.
#[derive(Serialize)]
pub struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
}

impl Api {
    /// A text that is too long for the context is counted all the same.
    pub(crate) fn tokenize(&self, body: Value) -> Result<Tokenized> {
        let (mut body, prompter) = (Fields::of_body(body)?, self.service.prompter());
        let tokens = if !body.peek("messages").is_null() {
            // Clients send the body of a whole chat, and these say nothing of its prompt.
            for name in ["n", "best_of", "logprobs", "top_logprobs", "include_reasoning"] {
                body.take(name);
            }
            let request = settings::common(prompts::chat(&mut body, self)?, &mut body)?;
            let tokens = request.check().and_then(|()| prompter.encode(&request.prompt, self.counting_context()));
            tokens.map_err(|error| ApiError::of_service(error, Route::Chat.names()))?
        } else {
            let text = body.require("prompt")?.string()?;
            match body.get("add_special_tokens", Field::boolean)? {
                Some(false) => prompter.tokenizer().encode_rendered(&text)?,
                Some(true) | None => prompter.tokenizer().encode_prompt(&text)?,
            }
        };
        Ok(Tokenized { count: tokens.len(), max_model_len: self.service.shape().context, tokens })
    }

    pub(crate) fn detokenize(&self, body: Value) -> Result<Value> {
        let tokens = Fields::of_body(body)?.require("tokens")?.tokens(self.service.shape().vocabulary)?;
        let tokenizer = self.service.prompter().tokenizer();
        if tokenizer.spelled_bytes(&tokens) > MAX_TEXT_BYTES {
            return Err(ApiError::field("tokens", format!("they spell over {} MiB", MAX_TEXT_BYTES >> 20)));
        }
        Ok(json!({"prompt": tokenizer.decode_with_special(&tokens)?}))
    }

    /// With the keys of `tokenizer_config.json`, from which clients such as lm-eval lay out prompts themselves.
    pub(crate) fn tokenizer_info(&self) -> Value {
        let prompter = self.service.prompter();
        let mut info = json!({
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": self.service.shape().context,
            "chat_template": prompter.template_source(),
            "bos_token": null,
            "eos_token": null,
            "pad_token": null,
        });
        for (name, spelling) in prompter.special_tokens() {
            info[name] = spelling.as_str().into();
        }
        info
    }
}
