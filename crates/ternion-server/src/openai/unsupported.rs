//! Fields of OpenAI's and vLLM's protocols that would change the answer, and that Ternion cannot honour.
//! They are refused, unless their values ask for nothing. Fields that are not known at all are ignored.

use serde_json::Value;

use crate::fields::{Field, Fields};
use crate::{ApiError, Result};

/// Names, the values that ask for nothing (in JSON), and what the others ask for.
type Unsupported = (&'static [&'static str], &'static [&'static str], &'static str);

pub const IN_REQUEST: &[Unsupported] = &[
    (&["tools", "functions"], &["[]"], "tool calls"),
    (&["tool_choice", "function_call"], &[r#""none""#, r#""auto""#], "tool calls"),
    (&["cache_salt"], &[], "separate prefix caches"),
    (&["web_search_options"], &[], "web searches"),
    (&["response_format"], &[r#"{"type": "text"}"#], "structured outputs"),
    (&["structured_outputs", "json_schema", "grammar"], &[], "structured outputs"),
    (&["guided_json", "guided_regex", "guided_choice", "guided_grammar"], &[], "structured outputs"),
    (&["modalities"], &[r#"["text"]"#], "outputs other than text"),
    (&["audio"], &[], "outputs other than text"),
    (&["reasoning_effort", "verbosity"], &[], "settings for effort and verbosity"),
    (&["chat_template", "chat_template_kwargs"], &["{}"], "changes to the chat template"),
    (&["add_generation_prompt"], &["true"], "changes to the chat template"),
    (&["continue_final_message"], &["false"], "changes to the chat template"),
    (&["store"], &["false"], "stored completions"),
    (&["suffix"], &[r#""""#], "insertions before a suffix"),
    (&["use_beam_search"], &["false"], "beam searches"),
    (&["min_tokens"], &["0"], "minimum lengths"),
    (&["truncate_prompt_tokens"], &[], "truncated prompts"),
    (&["allowed_token_ids", "bad_words"], &["[]"], "lists of tokens or words, other than `logit_bias`,"),
    (&["prompt_logprobs"], &[], "a prompt's log-probabilities, other than by `echo`,"),
    (&["include_stop_str_in_output"], &["false"], "stop strings in the output"),
    (&["skip_special_tokens"], &["true"], "special tokens in the output"),
];

pub const IN_CHAT: &[Unsupported] = &[(&["echo"], &["false"], "echoes of messages")];

pub const IN_COMPLETION: &[Unsupported] =
    &[(&["add_special_tokens"], &["true"], "texts without the tokenizer's special tokens, other than as token ids,")];

pub const IN_MESSAGE: &[Unsupported] =
    &[(&["tool_calls", "function_call"], &["[]"], "tool calls"), (&["audio"], &[], "inputs other than text")];

pub fn refuse_any(fields: &mut Fields, table: &[Unsupported]) -> Result<()> {
    for (names, harmless, feature) in table {
        for field in names.iter().filter_map(|name| fields.take(name)) {
            if !harmless.iter().any(|json| json.parse().is_ok_and(|value: Value| value == field.value)) {
                return Err(refusal(&field, &format!("{feature} are not supported")));
            }
        }
    }
    Ok(())
}

pub fn refusal(field: &Field, problem: &str) -> ApiError {
    field.refuse(problem).with_code("unsupported_parameter")
}
