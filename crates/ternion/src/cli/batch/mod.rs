//! `ternion batch`

mod input;
mod output;
mod results;
mod settings;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;

use futures_util::{TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use ternion_server::{Api, ApiError, MAX_BODY_BYTES, Record};
use tokio::sync::Semaphore;

use self::input::{Input, Line};
use self::output::Output;
use self::results::{Earlier, Origin};
use self::settings::Settings;
use super::options::{LoadOptions, RequestOptions, TemplateOption, check_defaults, with};
use super::signals::StopSignals;
use super::{Failure, Outcome, runtime, terminal};
use crate::{ModelBuilder, SharedModel};

/// Of the lines that are being worked on. Only those with images come near it.
const MOST_BYTES_AT_ONCE: usize = 4 * MAX_BODY_BYTES;

#[derive(clap::Args)]
pub struct Args {
    /// A request on each line, such as {"id": "a", "messages": [{"role": "user", "content": "Hi"}]}
    #[arg(value_name = "IN.jsonl")]
    input: PathBuf,
    /// Where the results go; the requests that it answers already are skipped
    #[arg(short, long, value_name = "OUT.jsonl")]
    output: PathBuf,
    /// A folder, a GGUF file, or a hub name such as owner/name or owner/name:Q4_K_M
    #[arg(short, long)]
    model: String,
    /// Also do again the requests whose result is an error
    #[arg(long)]
    retry_errors: bool,
    #[command(flatten)]
    template: TemplateOption,
    #[command(flatten)]
    requests: RequestOptions,
    #[command(flatten)]
    load: LoadOptions,
}

/// How far the batch has come, over all runs.
#[derive(Default)]
struct Tally {
    /// The digest of each request, in order.
    requests: Vec<String>,
    /// The digests of those that have a result.
    done: HashSet<String>,
    failed: usize,
}

pub fn run(args: Args) -> Outcome {
    if [&args.input, &args.output].contains(&&PathBuf::from("-")) {
        return Err(Failure::Usage("a batch needs files, so that it can be resumed; `-` is not one".into()));
    }
    let defaults = args.requests.defaults()?;
    let input = Input::open(&args.input)?;
    let builder = args.template.apply(args.load.builder(&args.model))?;
    // This command sets its own pace, so nothing is turned away.
    let mut builder = with(builder, args.requests.max_batch, ModelBuilder::max_batch).max_queue(usize::MAX);
    let (mut output, earlier) = Output::open(&args.output)?;
    let mut tally = args.take_stock(input, earlier.by_digest)?;
    let skipped = tally.done.len();
    let requests = tally.requests.len();

    let backend = builder.open_device()?;
    let checkpoint = builder.open_main(&*backend)?;
    let settings = Settings::new(&checkpoint, &args.load.model, &builder, &defaults)?;
    args.expect_alike(&earlier.origins, &settings)?;
    if skipped < requests {
        // These are the very files that were hashed, where the builder would ask the hub again.
        let (planned, prompter) = builder.plan_generator(checkpoint, &*backend, builder.shared_workload())?;
        let model = builder.share(planned.load(backend)?, prompter)?;
        check_defaults(&defaults, &model.service)?;
        let api = Arc::new(Api::new(model.service.clone(), args.model.clone(), defaults));
        runtime::start()?.block_on(args.work(&model, &api, &settings, &mut output, &mut tally))?;
    }
    output.close(&tally.requests)?;
    args.expect_same_input(&tally)?;
    let failed = tally.failed;
    let path = args.output.display();
    let new = requests - skipped;
    terminal::note(format_args!("{path}: {requests} in all, {new} done now, {skipped} there already"));
    if failed > 0 && failed == requests {
        return Err(Failure::Failed(format!("all {failed} failed; see their `error` fields, and --retry-errors")));
    }
    if failed > 0 {
        tracing::warn!("{failed} failed; see their `error` fields, and --retry-errors");
    }
    Ok(())
}

impl Args {
    /// Refuses to go on from answers of another model, or with other settings.
    fn expect_alike(&self, origins: &[Origin], now: &Settings) -> Outcome {
        // The run that added the first answer with settings has vetted those that have none.
        let is_vetted = origins.iter().any(|origin| origin.settings.is_some());
        let difference = origins.iter().find_map(|Origin { model, settings }| match settings {
            Some(settings) => settings.difference(now, model),
            None => (!is_vetted && !now.may_be_named(&self.model, model)).then(|| format!("of {model}")),
        });
        let Some(difference) = difference else { return Ok(()) };
        let path = self.output.display();
        Err(Failure::Failed(format!("{path} has results {difference}; go on with the same, or choose another output")))
    }

    /// Refuses to go on from results of other requests. The error of a mended line may stay.
    fn take_stock(&self, input: Input<'_>, mut earlier: HashMap<String, Earlier>) -> Outcome<Tally> {
        let mut tally = Tally::default();
        for line in input {
            let digest = line?.digest;
            tally.requests.push(digest.clone());
            let Some(Earlier { is_error, .. }) = earlier.remove(&digest) else { continue };
            if !(is_error && self.retry_errors) {
                tally.done.insert(digest);
                tally.failed += usize::from(is_error);
            }
        }
        let Some(Earlier { id, .. }) = earlier.values().find(|result| !result.is_error) else { return Ok(tally) };
        Err(Failure::Failed(format!(
            "{} has a result for {}, and {} has changed that request or lacks it; choose another output, or remove \
             that result",
            self.output.display(),
            ternion_text::json::to_string(id),
            self.input.display(),
        )))
    }

    /// The input once more, as far as it is what `digests` were taken from. It is not kept, since it may be huge.
    fn read_again<'a>(&'a self, digests: &'a [String]) -> Outcome<impl Iterator<Item = Outcome<Line>>> {
        let mut input = Input::open(&self.input)?;
        Ok(digests.iter().map(move |digest| {
            input.next().transpose()?.filter(|line| line.digest == *digest).ok_or_else(|| self.input_changed())
        }))
    }

    /// Success says that the input, as it is now, has been answered. One that was moved away has no more to ask.
    fn expect_same_input(&self, tally: &Tally) -> Outcome {
        if !self.input.exists() {
            return Ok(());
        }
        let digests = Input::open(&self.input)?.map(|line| Ok(line?.digest)).collect::<Outcome<Vec<_>>>()?;
        if digests == tally.requests { Ok(()) } else { Err(self.input_changed()) }
    }

    fn input_changed(&self) -> Failure {
        let path = self.input.display();
        Failure::Failed(format!("{path} was changed during the run; the same command does the requests that are left"))
    }

    async fn work(
        &self,
        model: &SharedModel,
        api: &Arc<Api>,
        settings: &Settings,
        output: &mut Output<'_>,
        tally: &mut Tally,
    ) -> Outcome {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {eta}").expect("the template is well formed");
        let bar =
            ProgressBar::new(tally.requests.len() as u64).with_style(style).with_position(tally.done.len() as u64);
        bar.reset_eta();
        let is_pending = |line: &Outcome<Line>| !line.as_ref().is_ok_and(|line| tally.done.contains(&line.digest));
        let room = Semaphore::new(MOST_BYTES_AT_ONCE);
        let with_room = async |line: Line| Ok((room.acquire_many(line.bytes as u32).await, line));
        let lines = stream::iter(self.read_again(&tally.requests)?.filter(is_pending)).and_then(with_room);
        let answers = lines.map_ok(async |(_room, line)| {
            let answer = answer(api, &line).await;
            Ok((line, answer))
        });
        // A second batch waits, ready to take each seat that comes free.
        let mut answers = pin!(answers.try_buffer_unordered(2 * model.max_batch()));
        let mut signals = StopSignals::catch()?;
        let resume = |why: &dyn std::fmt::Display| {
            let done = bar.position();
            let all = tally.requests.len();
            Failure::Failed(format!(
                "{why}; {done} of {all} requests are done, and the same command goes on from there"
            ))
        };
        loop {
            let (line, answer) = tokio::select! {
                () = signals.next() => return Err(resume(&"interrupted")),
                next = answers.try_next() => match next? {
                    Some(next) => next,
                    None => return Ok(()),
                },
            };
            // A fault of the device is no fault of the request, which must be tried again.
            if answer.is_err() {
                model.service.health().map_err(|fault| resume(&fault))?;
                tally.failed += 1;
            }
            output.add(&line, settings, answer)?;
            bar.inc(1);
        }
    }
}

async fn answer(api: &Arc<Api>, line: &Line) -> Result<String, ApiError> {
    let (route, mut body) = line.request.clone()?;
    body.as_object_mut().map(|fields| fields.remove("stream"));
    api.submit(route, body, &Record::default())?.whole().await
}
