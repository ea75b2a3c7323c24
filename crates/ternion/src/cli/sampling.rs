//! The options that say how tokens are chosen.

use ternion_service::Sampling;

use super::{Failure, Outcome};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct SamplingOptions {
    /// Temperature; 0 is greedy
    #[arg(long, alias = "temperature", value_name = "T")]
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
    /// Make sampling repeatable; -1 draws a new seed each time, as by default
    #[arg(long, value_name = "N", value_parser = seed)]
    seed: Option<i128>,
    /// Scale down the logits of tokens in the prompt or the output by this factor; 0.01 to 100, and 1 is off
    #[arg(long, alias = "repeat-penalty", value_name = "R")]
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
    /// The settings, which must be in range.
    pub fn read(&self) -> Outcome<Sampling> {
        let sampling = Sampling {
            temperature: self.temp,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            seed: self.seed.and_then(|seed| seed.try_into().ok()),
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            logit_bias: Some(self.logit_bias.clone()),
        };
        sampling.check().map_err(|error| Failure::Usage(error.to_string()))?;
        Ok(sampling)
    }
}

fn seed(text: &str) -> Result<i128, &'static str> {
    text.parse().ok().filter(|seed| (-1..=u64::MAX.into()).contains(seed)).ok_or("give a number below 2^64, or -1")
}

fn token_and_bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parsed = text.split_once('=').and_then(|(token, bias)| token.trim().parse().ok().zip(bias.trim().parse().ok()));
    parsed.ok_or("give a token id and a number, such as 42=2.5 or 7=-inf")
}
