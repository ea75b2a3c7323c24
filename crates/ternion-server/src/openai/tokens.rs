//! `/tokenize` and `/detokenize`, with vLLM's fields.

use serde_json::{Value, json};

use super::{Route, prompts};
use crate::read::{Field, Fields, unsupported};
use crate::{Api, ApiError, Result};

impl Api {
    /// A text that is too long for the context is counted all the same.
    pub(crate) fn tokenize(&self, body: Value) -> Result<Value> {
        let (mut body, prompter) = (Fields::of_body(body)?, self.service.prompter());
        let tokens = if !body.peek("messages").is_null() {
            unsupported::refuse_any(&mut body, unsupported::IN_REQUEST)?;
            let request = prompts::chat(&mut body)?;
            let tokens = request.check().and_then(|()| prompter.encode(&request.prompt, usize::MAX));
            tokens.map_err(|error| ApiError::of_service(error, Route::Chat.names()))?
        } else {
            let text = body.require("prompt")?.string()?;
            match body.get("add_special_tokens", Field::boolean)? {
                Some(false) => prompter.tokenizer().encode_rendered(&text)?,
                Some(true) | None => prompter.tokenizer().encode_prompt(&text)?,
            }
        };
        Ok(json!({"count": tokens.len(), "max_model_len": self.service.shape().context, "tokens": tokens}))
    }

    pub(crate) fn detokenize(&self, body: Value) -> Result<Value> {
        let tokens = Fields::of_body(body)?.require("tokens")?.tokens(self.service.shape().vocabulary)?;
        Ok(json!({"prompt": self.service.prompter().tokenizer().decode_with_special(&tokens)?}))
    }
}
