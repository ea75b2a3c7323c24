//! The options that say how tokens are chosen.

use super::options::with;
use super::{Failure, Outcome};
use crate::Request;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct SamplingOptions {
    /// Temperature; 0 is greedy
    #[arg(long, value_name = "T")]
    temp: Option<f32>,
    /// Keep the K most probable tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Keep the most probable tokens that make up this share; 1 keeps all
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep tokens with at least this share of the best one's probability; 0 keeps all
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Make sampling repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Scale down the logits of tokens in the prompt or the output by this factor; 0.01 to 100, and 1 is off
    #[arg(long, value_name = "R")]
    repetition_penalty: Option<f32>,
    /// Subtract this from a token's logit for each time that the output has it; -2 to 2
    #[arg(long, value_name = "F")]
    frequency_penalty: Option<f32>,
    /// Subtract this once from the logit of each token that the output has; -2 to 2
    #[arg(long, value_name = "F")]
    presence_penalty: Option<f32>,
    /// Add to the logits of these token ids, as in 42=2.5,7=-inf; -100 to 100, or -inf to ban one
    #[arg(long, value_name = "ID=BIAS", value_delimiter = ',', value_parser = token_and_bias)]
    logit_bias: Vec<(u32, f32)>,
}

impl SamplingOptions {
    /// `request` with these settings, which must be in range.
    pub fn apply(&self, request: Request) -> Outcome<Request> {
        let request = with(request, self.temp, Request::temperature);
        let request = with(request, self.top_k, Request::top_k);
        let request = with(request, self.top_p, Request::top_p);
        let request = with(request, self.min_p, Request::min_p);
        let request = with(request, self.seed, Request::seed);
        let request = with(request, self.repetition_penalty, Request::repetition_penalty);
        let request = with(request, self.frequency_penalty, Request::frequency_penalty);
        let request = with(request, self.presence_penalty, Request::presence_penalty);
        let request = request.logit_bias(self.logit_bias.iter().copied());
        request.check().map_err(|error| Failure::Usage(error.to_string()))?;
        Ok(request)
    }
}

fn token_and_bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parsed = text.split_once('=').and_then(|(token, bias)| token.trim().parse().ok().zip(bias.trim().parse().ok()));
    parsed.ok_or("give a token id and a number, such as 42=2.5 or 7=-inf")
}
