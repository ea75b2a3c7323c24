//! `ternion bench`

use std::io::Write;
use std::time::Instant;

use serde_json::{Value, json};
use ternion_engine::{Engine, Event, FinishReason, Limits, Request, SequenceId, Timing, Workload, megabytes};
use ternion_formats::GenerationDefaults;
use ternion_service::Sampling;

use super::options::{LoadOptions, Opened, WeightOptions, count_up_to};
use super::sampling::SamplingOptions;
use super::{Failure, Outcome};
use crate::{Device, Error, Result};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    weights: WeightOptions,
    #[command(flatten)]
    work: Benchmark,
    /// Timed runs, after one short warm-up; the median is reported
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count_up_to(1000))]
    runs: usize,
    /// Also time each kernel, in one more run
    #[arg(long)]
    profile: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "Sampling (greedy by default)")]
    sampling: SamplingOptions,
    #[command(flatten)]
    load: LoadOptions,
}

#[derive(Clone, Copy, clap::Args)]
struct Benchmark {
    /// Prompt tokens in each sequence
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = count_up_to(1 << 24))]
    prompt: usize,
    /// Tokens to decode for each sequence
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count_up_to(1 << 24))]
    tokens: usize,
    /// Sequences that run together
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count_up_to(Limits::MAX_SEQUENCES as u32))]
    batch: usize,
}

pub fn run(args: Args, out: &mut impl Write) -> Outcome {
    let work = args.work;
    // Prefill samples one token before the decoded ones.
    let length = work.prompt + 1 + work.tokens;
    if let Some(context) = args.load.model.ctx_size.filter(|&context| context < length) {
        return Err(Failure::Usage(format!(
            "--prompt and --tokens need a context of {length}, and --ctx-size is {context}"
        )));
    }
    let settings = args.sampling.read()?;
    let mut builder = args.weights.builder(&args.load).context_size(args.load.model.ctx_size.unwrap_or(length));
    // Guesses at a made-up prompt say nothing of real ones, and would spoil the bytes for a token.
    if builder.draft_tokens.is_none() {
        builder = builder.draft_head(false);
    }
    // No image comes, so no mmproj file is worth fetching.
    builder.vision.get_or_insert(false);
    let backend = builder.open_device()?;
    let device = Device::of(&*backend);
    let Opened { config, weights, pipeline, mut draft, tower } = args.weights.open(&mut builder, &*backend)?;
    builder.expect_generator(pipeline.as_ref())?;
    // A random head is timed apart, since next to none of its guesses are right.
    let random_head = draft.take_if(|_| args.weights.is_random()).map(|head| (head, builder.draft_tokens.take()));
    let planned =
        builder.plan(&config, &*weights, (draft.as_ref(), tower.as_ref()), &*backend, Workload::Batch(work.batch))?;
    let lengths = work.prompt + 1..=work.prompt + work.tokens;
    let row = settings.row(&GenerationDefaults::NEUTRAL, 0);
    let bytes_per_token = planned.blueprint.bytes_per_token(&*backend, work.batch, lengths, &row);
    let mut engine = planned.load(backend)?;

    let time = |work: Benchmark, engine: &mut Engine| work.time(engine, config.vocab_size, &settings);
    time(Benchmark { prompt: work.prompt.min(32), tokens: work.tokens.min(2), ..work }, &mut engine)?;
    // A shared machine's bandwidth changes from moment to moment, so the best of probes on either side of each run counts.
    let probe = |engine: &mut Engine| engine.backend().read_bandwidth().map_err(Error::plan);
    let (mut runs, mut bandwidth) = (Vec::new(), probe(&mut engine)? / 1e9);
    for _ in 0..args.runs {
        runs.push(time(work, &mut engine)?);
        bandwidth = bandwidth.max(probe(&mut engine)? / 1e9);
    }
    let [prefill, decode] = [0, 1].map(|phase| median(runs.iter().map(|speeds| speeds[phase]).collect()));
    let timings = args.profile.then(|| engine.profile(|engine| time(work, engine).map(drop))).transpose()?;
    let peak_memory = engine.backend().peak_memory();
    drop(engine);

    let mut draft_cost = None;
    if let Some((head, Some(guesses))) = random_head {
        builder.draft_tokens = Some(guesses);
        builder.context = Some(length + work.tokens * guesses);
        let backend = builder.open_device()?;
        let planned =
            builder.plan(&config, &*weights, (Some(&head), tower.as_ref()), &*backend, Workload::Batch(work.batch))?;
        let engine = &mut planned.load(backend)?;
        let mut time = |work: Benchmark| work.time_drafts(guesses, engine, config.vocab_size, &settings);
        time(Benchmark { prompt: work.prompt.min(32), tokens: work.tokens.min(2), ..work })?;
        let seconds = median((0..args.runs).map(|_| time(work)).collect::<Outcome<_>>()?);
        draft_cost = Some((guesses, seconds * decode / work.batch as f64));
    }

    if args.json {
        let mut result = json!({
            "device": device.to_string(),
            "device_name": device.name(),
            "prefill_tok_s": prefill,
            "decode_tok_s": decode,
            "bytes_per_token": bytes_per_token,
            "read_gb_s": bandwidth,
            "peak_memory_bytes": peak_memory,
        });
        draft_cost.into_iter().for_each(|(_, cost)| result["draft_step_cost"] = cost.into());
        if let Some(timings) = timings {
            result["profile"] = timings.iter().map(timing_json).collect();
        }
        return Ok(writeln!(out, "{result}")?);
    }
    let achieved = decode * bytes_per_token as f64 / 1e9;
    writeln!(out, "device   {device} ({})", device.name())?;
    writeln!(out, "prefill  {prefill:.1} tokens/s ({} x {} tokens)", work.batch, work.prompt)?;
    writeln!(out, "decode   {decode:.1} tokens/s ({} x {} tokens)", work.batch, work.tokens)?;
    if let Some((guesses, cost)) = draft_cost {
        writeln!(out, "drafts   a step with {guesses} guesses costs {cost:.2} plain ones")?;
    }
    writeln!(out, "reads    {} a token: {achieved:.1} of {bandwidth:.1} GB/s", megabytes(bytes_per_token))?;
    writeln!(out, "memory   {} at its peak", megabytes(peak_memory))?;
    timings.map_or(Ok(()), |timings| write_profile(out, timings))
}

impl Benchmark {
    /// Submits the batch, and runs it up to each sequence's first token.
    fn prefill(self, engine: &mut Engine, vocabulary: usize, settings: &Sampling) -> Result<Vec<(SequenceId, Event)>> {
        for sequence in 0..self.batch {
            let token = |position: usize| ((sequence * self.prompt + position + 1) * 7919 % vocabulary) as u32;
            let request = Request {
                prompt: (0..self.prompt).map(token).collect(),
                max_tokens: 1 + self.tokens,
                // The checkpoint's settings are left out, so that the options alone say what is timed.
                sampling: settings.row(&GenerationDefaults::NEUTRAL, 0),
                penalties: settings.penalties(&GenerationDefaults::NEUTRAL),
                ..Request::default()
            };
            engine.submit(request).map_err(Error::engine)?;
        }
        // Prompts go before decode, so the first events are each sequence's start and first token.
        let mut events = Vec::with_capacity(self.batch * (self.tokens + 3));
        while events.len() < 2 * self.batch {
            engine.step(&mut events).map_err(Error::engine)?;
        }
        Ok(events)
    }

    /// The seconds that a step with so many `guesses` for each sequence takes, theirs included.
    fn time_drafts(self, guesses: usize, engine: &mut Engine, vocabulary: usize, settings: &Sampling) -> Outcome<f64> {
        // No draft is cut short by the end of its sequence, however many are right.
        let mut events = Self { tokens: self.tokens * (1 + guesses), ..self }.prefill(engine, vocabulary, settings)?;
        let (started, before) = (Instant::now(), engine.activity().drafted_tokens);
        (0..self.tokens).try_for_each(|_| engine.step(&mut events)).map_err(Error::engine)?;
        let seconds = started.elapsed().as_secs_f64();
        let drafted = engine.activity().drafted_tokens - before;
        engine.cancel_all();
        if drafted != (self.tokens * self.batch * guesses) as u64 {
            return Err(Failure::Usage(
                "a step has no room for so many guesses; lower --batch or --draft-tokens".into(),
            ));
        }
        Ok(seconds / self.tokens as f64)
    }

    /// Prefill and decode speeds by the wall clock, in tokens a second over the whole batch.
    fn time(self, engine: &mut Engine, vocabulary: usize, settings: &Sampling) -> Result<[f64; 2]> {
        let started = Instant::now();
        let mut events = self.prefill(engine, vocabulary, settings)?;
        let prefilled = Instant::now();
        while !engine.is_idle() {
            engine.step(&mut events).map_err(Error::engine)?;
        }
        let prefill = (prefilled - started).as_secs_f64();
        let decode = prefilled.elapsed().as_secs_f64();
        if events.iter().any(|(_, event)| *event == Event::Finished(FinishReason::Fault)) {
            return Err(Error::engine(ternion_engine::Error::NotFinite));
        }
        Ok([(self.batch * self.prompt) as f64 / prefill, (self.batch * self.tokens) as f64 / decode])
    }
}

fn median(mut numbers: Vec<f64>) -> f64 {
    numbers.sort_by(f64::total_cmp);
    f64::midpoint(numbers[(numbers.len() - 1) / 2], numbers[numbers.len() / 2])
}

fn rows(timing: &Timing) -> String {
    format!("{:?}", timing.class).to_lowercase()
}

fn timing_json(timing: &Timing) -> Value {
    let Timing { op, kernel, calls, total, .. } = timing;
    json!({"rows": rows(timing), "op": op, "kernel": kernel, "calls": calls, "seconds": total.as_secs_f64()})
}

fn write_profile(out: &mut impl Write, mut timings: Vec<Timing>) -> Outcome {
    timings.sort_by_key(|timing| (timing.class as u8, std::cmp::Reverse(timing.total)));
    writeln!(out, "\nrows   total ms   calls    µs each  kernel")?;
    for timing in &timings {
        let Timing { op, kernel, calls, total, .. } = timing;
        let milliseconds = total.as_secs_f64() * 1e3;
        let each = total.as_secs_f64() * 1e6 / *calls as f64;
        writeln!(out, "{:4} {milliseconds:10.2} {calls:7} {each:10.1}  {kernel:26} {op}", rows(timing))?;
    }
    Ok(())
}
