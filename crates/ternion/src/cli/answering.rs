//! The options of the commands that answer one user: `run`, `generate` and `chat`.

use std::path::PathBuf;

use super::options::{LoadOptions, TemplateOption, TokenLimit, token_limit};
use super::sampling::SamplingOptions;

#[derive(clap::Args)]
pub struct AnswerOptions {
    /// An image for the model to see before the first message's text; may be given more than once
    #[arg(long, value_name = "FILE")]
    pub image: Vec<PathBuf>,
    /// A system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    #[command(flatten)]
    pub template: TemplateOption,
    /// The most tokens in an answer; -1 goes on to a stop token, or the context's end
    #[arg(short = 'n', long, value_name = "N", value_parser = token_limit, default_value = "-1", allow_negative_numbers = true)]
    pub max_tokens: TokenLimit,
    /// Have a reasoning model answer without thinking first
    #[arg(long)]
    pub no_think: bool,
    #[command(flatten, next_help_heading = "Sampling (defaults come from the checkpoint)")]
    pub sampling: SamplingOptions,
    #[command(flatten)]
    pub load: LoadOptions,
}
