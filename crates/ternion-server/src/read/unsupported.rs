//! Fields of the protocols, and of vLLM's and llama.cpp's additions to them, that would change the answer, and that
//! Ternion cannot honour. They are refused, unless their values ask for nothing. Fields that are not known at all are
//! ignored, and so are those that only tune one of these, such as `mirostat_tau`.

use serde_json::{Value, json};

use super::{Field, Fields};
use crate::{ApiError, Result};

/// Names, a test for the values that ask for nothing, and what the others ask for.
type Unsupported = (&'static [&'static str], fn(&Value) -> bool, &'static str);

pub const SAMPLERS: &str = "samplers other than temperature, top-k, top-p and min-p, in that order,";

/// On every route that generates.
pub const IN_REQUEST: &[Unsupported] = &[
    (&["mirostat", "mirostat_mode", "dynatemp_range", "xtc_probability", "top_a"], is_off, SAMPLERS),
    (&["typical_p", "typ_p", "tfs_z"], |it| it.as_f64().is_some_and(|share| share >= 1.0), SAMPLERS),
    (&["top_n_sigma"], |it| it.as_f64().is_some_and(|deviations| deviations <= 0.0), SAMPLERS),
    (&["adaptive_target"], |it| it.as_f64().is_some_and(|target| target < 0.0), SAMPLERS),
    (&["min_keep"], |it| is_off(it) || is_one(it), SAMPLERS),
    (&["dry_multiplier", "repetition_detection"], is_off, "penalties on repeated sequences"),
    (&["use_beam_search"], is_off, "beam searches"),
    (&["logits_processors", "vllm_xargs"], is_off, "extensions of the sampler"),
    (&["watermarking"], is_off, "watermarks"),
    (&["allowed_token_ids", "bad_words"], is_off, "lists of tokens or words, other than `logit_bias`,"),
    (&["lora"], |it| it.as_array().is_some_and(|all| all.iter().all(|one| is_off(&one["scale"]))), "adapters"),
    (&["grammar_lazy", "structural_tag"], is_off, "formats that wait for a trigger"),
    (&["guided_whitespace_pattern"], is_off, "rules for white space"),
    (&["n_indent"], is_off, "stops by indentation"),
    (&["t_max_predict_ms"], |it| it.as_f64().is_some_and(|time| time <= 0.0), "limits of time"),
    (&["include_stop_str_in_output"], is_off, "stop strings in the output"),
    (&["skip_special_tokens"], |it| *it == true, "special tokens in the output"),
    (&["truncate_prompt_tokens"], never, "truncated prompts"),
    (&["prompt_embeds"], never, "prompts of embeddings"),
    (&["chat_template", "generation_prompt"], is_off, "changes to the chat template"),
    (&["reasoning_budget_message"], is_off, "messages at the end of a thinking budget"),
    (&["reasoning_format"], |it| *it == "auto" || *it == "deepseek", "answers with their thinking left in"),
    (&["prompt_logprobs"], never, "a prompt's log-probabilities, other than by `echo`,"),
    (&["n_probs", "post_sampling_probs", "logprob_token_ids"], is_off, "probabilities, other than by `logprobs`,"),
    (
        &["return_tokens", "return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"],
        is_off,
        "token ids and prompts in the response",
    ),
    (&["functions"], is_off, "functions, other than as `tools`,"),
    (&["function_call"], |it| *it == "none" || *it == "auto", "functions, other than as `tools`,"),
    (&["web_search_options"], never, "web searches"),
    (&["modalities"], |it| *it == json!(["text"]), "outputs other than text"),
    (&["audio"], never, "outputs other than text"),
];

/// Those that only some routes read.
pub const UNLESS_READ: &[Unsupported] = &[
    (&["n", "n_cmpl", "best_of"], is_one, "on this route, several choices"),
    (&["logprobs", "top_logprobs"], is_off, "on this route, log-probabilities"),
    (&["echo"], is_off, "on this route, echoes"),
    (&["suffix"], is_off, "on this route, insertions before a suffix"),
    (&["add_special_tokens"], is_off, "on this route, special tokens beyond the template's"),
    (&["continue_final_message"], is_off, "on this route, changes to the last message"),
    (&["add_generation_prompt"], |it| *it == true, "on this route, changes to the last message"),
    (&["include_reasoning"], |it| *it == true, "on this route, answers without their thinking"),
];

pub const IN_COMPLETION: &[Unsupported] = &[
    (&["add_special_tokens"], |it| *it == true, "texts without the tokenizer's special tokens, other than as ids,"),
    (&["tools", "documents"], is_off, "tools and documents, other than in a chat,"),
    (
        &["thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"],
        |it| *it == -1,
        "thinking budgets, other than in a chat,",
    ),
];

pub const IN_STRUCTURED_OUTPUTS: &[Unsupported] = &[
    (&["structural_tag"], is_off, "formats that wait for a trigger"),
    (&["disable_any_whitespace", "whitespace_pattern"], is_off, "rules for white space"),
];

pub const IN_ENCODING: &[Unsupported] = &[
    (&["add_special_tokens"], |it| *it == true, "texts without the tokenizer's special tokens, other than as ids,"),
    (&["truncation_side", "truncation_direction"], |it| *it == "right" || *it == "Right", "cuts at a text's start"),
    (&["embed_dtype", "output_dtype"], |it| *it == "float32" || *it == "float", "numbers other than 32-bit floats"),
    (&["rank_fields", "max_chunks_per_doc"], is_off, "documents in several parts"),
];

pub const IN_MESSAGE: &[Unsupported] =
    &[(&["function_call"], never, "calls, other than as `tool_calls`,"), (&["audio"], never, "messages with audio")];

pub const IN_MESSAGES: &[Unsupported] = &[(&["mcp_servers", "container"], is_off, "tools that the server runs")];

pub const IN_RESPONSES: &[Unsupported] = &[
    (&["conversation"], never, "stored conversations, other than by `previous_response_id`,"),
    (&["prompt"], never, "stored prompts"),
    (
        &["include"],
        |it| it.as_array().is_none_or(|all| all.iter().all(|part| part != "message.output_text.logprobs")),
        "on this route, log-probabilities",
    ),
    (&["background"], is_off, "responses in the background"),
];

pub fn refuse_any(fields: &mut Fields, table: &[Unsupported]) -> Result<()> {
    for (names, asks_for_nothing, feature) in table {
        if let Some(field) = names.iter().filter_map(|name| fields.take(name)).find(|it| !asks_for_nothing(&it.value)) {
            return Err(refusal(&field, &format!("{feature} are not supported")));
        }
    }
    Ok(())
}

pub fn refusal(field: &Field, problem: &str) -> ApiError {
    field.refuse(problem).with_code("unsupported_parameter")
}

/// False, zero or empty.
fn is_off(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_on) => !is_on,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
    }
}

fn is_one(value: &Value) -> bool {
    value.as_f64() == Some(1.0)
}

fn never(_: &Value) -> bool {
    false
}
