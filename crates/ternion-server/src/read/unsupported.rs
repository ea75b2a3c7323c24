//! Fields of the protocols, and of vLLM's additions to them, that would change the answer, and that Ternion cannot honour.
//! They are refused, unless their values ask for nothing. Fields that are not known at all are ignored.

use serde_json::Value;

use super::{Field, Fields};
use crate::{ApiError, Result};

/// Names, the values that ask for nothing (in JSON), and what the others ask for.
type Unsupported = (&'static [&'static str], &'static [&'static str], &'static str);

pub const IN_REQUEST: &[Unsupported] = &[
    (&["functions"], &["[]"], "functions, other than as `tools`,"),
    (&["function_call"], &[r#""none""#, r#""auto""#], "functions, other than as `tools`,"),
    (&["cache_salt"], &[], "separate prefix caches"),
    (&["web_search_options"], &[], "web searches"),
    (&["structured_outputs", "json_schema", "grammar"], &[], "formats, other than by `response_format`,"),
    (
        &["guided_json", "guided_regex", "guided_choice", "guided_grammar"],
        &[],
        "formats, other than by `response_format`,",
    ),
    (&["modalities"], &[r#"["text"]"#], "outputs other than text"),
    (&["audio"], &[], "outputs other than text"),
    (&["chat_template"], &[], "changes to the chat template"),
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

pub const IN_COMPLETION: &[Unsupported] = &[
    (&["add_special_tokens"], &["true"], "texts without the tokenizer's special tokens, other than as token ids,"),
    (&["tools"], &["[]"], "tools, other than in a chat,"),
];

pub const IN_MESSAGE: &[Unsupported] =
    &[(&["function_call"], &[], "calls, other than as `tool_calls`,"), (&["audio"], &[], "inputs other than text")];

pub const IN_MESSAGES: &[Unsupported] = &[(&["mcp_servers", "container"], &["[]"], "tools that the server runs")];

pub const IN_RESPONSES: &[Unsupported] = &[
    (&["previous_response_id", "conversation"], &[], "stored conversations, in place of the whole `input`,"),
    (&["prompt"], &[], "stored prompts"),
    (&["background"], &["false"], "responses in the background"),
    (&["top_logprobs"], &["0"], "log-probabilities, other than in chat completions,"),
];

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
