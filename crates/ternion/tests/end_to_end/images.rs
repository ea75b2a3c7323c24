//! Prompts that have images, in the engine: against transformers, in any chunks, cached, and while their features are late.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;

use serde_json::Value;
use ternion_engine::{
    Blueprint, Engine, Event, Features, FinishReason, ImageFailure, ImageRun, Limits, Request, Speculation, Workload,
};
use ternion_models::Checkpoint;
use ternion_plan::Plan;

use crate::speculation::{OWN_HEAD, record_of};
use crate::spread::{borrower, each_way};
use crate::support::{backend, data, device, ids, json, limits, outcomes};
use crate::towers::{FAMILIES, features, open};

const PLACEHOLDER: u32 = 33;
const CONTEXT: usize = 256;
/// In log-probability. Keys and values are f16, and a GPU rounds the inputs of products to that too.
const TOLERANCE: f32 = 0.02;

/// Features that come only once they have been asked for so many more times, or never.
#[derive(Debug)]
struct Late {
    name: u8,
    rows: Result<Arc<[f32]>, ImageFailure>,
    delay: AtomicUsize,
    /// How often they have been given.
    given: AtomicUsize,
}

impl Features for Late {
    fn digest(&self) -> [u8; 32] {
        [self.name; 32]
    }

    fn poll(&self) -> Poll<Result<Arc<[f32]>, ImageFailure>> {
        if self.delay.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
            return Poll::Pending;
        }
        self.given.fetch_add(1, Relaxed);
        Poll::Ready(self.rows.clone())
    }
}

fn late(name: u8, rows: Result<Arc<[f32]>, ImageFailure>, delay: usize) -> Arc<Late> {
    Arc::new(Late { name, rows, delay: delay.into(), given: 0.into() })
}

struct Fixture {
    name: &'static str,
    plan: Plan,
    expected: Value,
    stand_in: Option<u32>,
    /// Each picture's cells across a view, and the features of all of its views.
    pictures: [(usize, Arc<[f32]>); 2],
}

impl Fixture {
    fn open(name: &'static str) -> Self {
        let folder = data("towers").join(name);
        let (model, tower) = open(&folder);
        Self {
            name,
            plan: ternion_models::record(&model.config.seeing(&tower.spec), &*model.weights).unwrap(),
            expected: json(folder.join("expected.json")),
            stand_in: tower.spec.stand_in(),
            pictures: features(&tower, 512, "").map(|(columns, rows)| (columns, rows.into())),
        }
    }

    fn engine(&self, limits: Limits, speculation: Speculation) -> Engine {
        let backend = backend();
        let blueprint = Blueprint::speculating(self.plan.clone(), speculation, &*backend, limits).unwrap();
        Engine::load(backend, blueprint).unwrap()
    }

    fn service(&self) -> Engine {
        self.engine(limits(Workload::Service { sequences: Some(3) }, CONTEXT, 96), Speculation::default())
    }

    fn sources(&self, delay: usize) -> [Arc<Late>; 2] {
        [0, 1].map(|index| late(index, Ok(self.pictures[usize::from(index)].1.clone()), delay))
    }

    /// Its prompt, whose placeholders take the rows of `sources` in turn.
    fn request(&self, sources: &[Arc<Late>; 2]) -> Request {
        let prompt = ids(&self.expected["prompt"]);
        let width = self.plan.inputs.given_embeddings.unwrap()[1].width;
        let (mut images, mut start, mut picture, mut first_row) = (Vec::new(), 0, 0, 0);
        for run in prompt.chunk_by(|a, b| a == b) {
            if run[0] == PLACEHOLDER {
                let (columns, rows) = &self.pictures[picture];
                let features = sources[picture].clone();
                images.push(ImageRun {
                    tokens: start..start + run.len(),
                    stand_in: self.stand_in,
                    columns: *columns,
                    features,
                    first_row,
                });
                first_row = (first_row + run.len()) % (rows.len() / width);
                picture += usize::from(first_row == 0);
            }
            start += run.len();
        }
        let max_tokens = self.expected["answer"].as_array().unwrap().len();
        Request { prompt, images, max_tokens, logprobs: Some(5), ..Request::default() }
    }

    /// The largest error in the log-probabilities of the reference's best tokens. It is infinite if another token is chosen.
    fn error(&self, events: &[Event]) -> f32 {
        let steps: Vec<Vec<(u32, f32)>> = serde_json::from_value(self.expected["answer"].clone()).unwrap();
        assert_eq!(events.len(), steps.len() + 2, "{}: {events:?}", self.name);
        let mut largest = 0.0_f32;
        for (event, best) in events[1..].iter().zip(steps) {
            let Event::Token(token, Some(logprobs)) = event else { panic!("{}: {event:?}", self.name) };
            for (wanted, logprob) in &best {
                let got = logprobs.top.iter().find(|(id, _)| id == wanted && *token == best[0].0);
                largest = largest.max(got.map_or(f32::INFINITY, |(_, got)| (got - logprob).abs()));
            }
        }
        largest
    }

    fn assert_right(&self, events: &[Event]) {
        assert!(self.error(events) < TOLERANCE, "{}: {events:?}", self.name);
    }
}

#[test]
fn each_family_gives_the_references_answer_in_any_chunks_and_with_drafts() {
    for fixture in FAMILIES.map(Fixture::open) {
        let least = if fixture.plan.inputs.horizons.is_some() { 72 } else { 5 };
        for (step_tokens, no_fuse, prompt_lookup) in [(512, "", false), (least, "", true), (least + 12, "all", false)] {
            let limits =
                Limits { no_fuse: no_fuse.parse().unwrap(), ..limits(Workload::Batch(2), CONTEXT, step_tokens) };
            let speculation =
                Speculation { prompt_lookup, draft_model: None, draft_tokens: prompt_lookup.then_some(3) };
            let requests = [0, 3].map(|delay| fixture.request(&fixture.sources(delay)));
            outcomes(&mut fixture.engine(limits, speculation), requests).iter().for_each(|it| fixture.assert_right(it));
        }
    }
}

#[test]
fn the_cache_knows_an_image_by_its_content_and_does_not_ask_for_it_again() {
    for fixture in FAMILIES.map(Fixture::open) {
        let engine = &mut fixture.service();
        let [first] = outcomes(engine, [fixture.request(&fixture.sources(1))]);
        fixture.assert_right(&first);

        let sources = fixture.sources(0);
        let [again] = outcomes(engine, [fixture.request(&sources)]);
        fixture.assert_right(&again);
        assert!(
            matches!(again[0], Event::Started { cached: 64.. }) && sources[0].given.load(Relaxed) == 0,
            "{again:?}"
        );

        // Its tokens are the same, and the first block has only a few of the image's.
        let negated = fixture.pictures[0].1.iter().map(|it| -it).collect();
        let [other] = outcomes(engine, [fixture.request(&[late(7, Ok(negated), 0), sources[1].clone()])]);
        assert_eq!(other[0], Event::Started { cached: 0 });
        assert!(fixture.error(&other) > 5.0 * TOLERANCE, "{}", fixture.name);
    }
}

#[test]
fn others_go_on_while_an_image_is_late_and_when_it_fails() {
    for fixture in ["gemma4", "qwen3.5"].map(Fixture::open) {
        let engine = &mut fixture.service();
        let (stuck, sources) = (fixture.sources(usize::MAX), fixture.sources(0));
        let waiting = engine.submit(Request { cache_salt: Some("apart".into()), ..fixture.request(&stuck) }).unwrap();
        let text = engine.submit(Request { prompt: vec![1, 2, 3], max_tokens: 100, ..Request::default() }).unwrap();
        let damaged = ImageFailure::File("it is damaged".into());
        let failing = engine.submit(fixture.request(&[sources[0].clone(), late(9, Err(damaged.clone()), 4)])).unwrap();
        let mut events = Vec::new();
        (0..40).for_each(|_| engine.step(&mut events).unwrap());
        // The image now comes beside a stream, and is more than the share of prompts in such a step.
        stuck.iter().for_each(|source| source.delay.store(0, Relaxed));
        (0..40).for_each(|_| engine.step(&mut events).unwrap());
        let of = |id| Vec::from_iter(events.iter().filter(|(own, _)| *own == id).map(|(_, event)| event.clone()));
        assert!(of(text).len() > 75);
        assert_eq!(of(failing)[1..], [Event::Finished(FinishReason::ImageFailed(damaged))]);
        fixture.assert_right(&of(waiting));
    }
}

#[test]
fn so_it_is_when_preempted() {
    for fixture in ["gemma4-e", "qwen3.5"].map(Fixture::open) {
        let service = limits(Workload::Service { sequences: Some(3) }, CONTEXT, 96);
        let roomy = fixture.service().memory();
        // Only some budgets admit prompts whose answers then do not fit.
        let preemptions = [1, 2, 3, 4].map(|eighths| {
            let limits = Limits { max_memory: Some(roomy.total() - roomy.cache * eighths / 8), ..service };
            let engine = &mut fixture.engine(limits, Speculation::default());
            let requests = ["a", "b", "c"].map(|salt| Request {
                cache_salt: Some(salt.into()),
                max_tokens: usize::MAX,
                ..fixture.request(&fixture.sources(2))
            });
            for events in outcomes(engine, requests) {
                assert_eq!(events.last(), Some(&Event::Finished(FinishReason::Length)));
                fixture.assert_right(&events[..8]);
            }
            engine.activity().preemptions
        });
        assert_ne!(preemptions, [0; 4], "{}", fixture.name);
    }
}

#[test]
fn so_it_is_over_several_devices() {
    for fixture in ["qwen3-vl-moe", "gemma4-e", "qwen3.5"].map(Fixture::open) {
        let gpu = || if device() == "cpu" { Box::new(borrower(&fixture.plan)) } else { backend() };
        let limits = limits(Workload::Batch(3), CONTEXT, 512);
        for engine in &mut each_way(&fixture.plan, limits, &Speculation::default(), &gpu) {
            // Together they are long enough to go in chunks.
            let requests = [0; 3].map(|delay| fixture.request(&fixture.sources(delay)));
            outcomes(engine, requests).iter().for_each(|events| fixture.assert_right(events));
        }
    }
}

#[test]
fn no_kind_of_drafter_changes_the_answer_to_an_image() {
    for (model, draft, tower) in [
        ("heads/mtp", OWN_HEAD, "qwen3.5"),
        ("heads/mtp", "heads/mtp", "qwen3.5"),
        ("heads/assistant", "heads/assistant/head", "gemma4"),
        ("heads/eagle3", "heads/eagle3/plain", "qwen3.5"),
    ] {
        let mut main = Checkpoint::open(&data(model)).unwrap();
        main.config = main.config.seeing(&open(&data("towers").join(tower)).1.spec);
        let rows = (0..6 * main.config.hidden_size()).map(|at| (at as f32).sin()).collect();
        let image =
            ImageRun { tokens: 30..36, stand_in: None, columns: 3, features: late(0, Ok(rows), 0), first_row: 0 };
        let prompt = (0..40).map(|at| if image.tokens.contains(&at) { 1 } else { (at * at % 29) as u32 }).collect();
        let request = Request { prompt, images: vec![image], max_tokens: 12, ..Request::default() };
        let [plain, drafted] = [None, Some(draft)].map(|draft| {
            let (plan, draft_model) = record_of(&main, draft);
            let speculation = Speculation { prompt_lookup: false, draft_model, draft_tokens: draft.map(|_| 3) };
            let (backend, limits) = (backend(), limits(Workload::Service { sequences: Some(2) }, CONTEXT, 96));
            let blueprint = Blueprint::speculating(plan, speculation, &*backend, limits).unwrap();
            let engine = &mut Engine::load(backend, blueprint).unwrap();
            (outcomes(engine, [request.clone()]), engine.activity().drafted_tokens)
        });
        assert!(plain.0 == drafted.0 && drafted.1 > 0, "{model} with {draft}: {plain:?} and {drafted:?}");
    }
}

#[test]
fn runs_that_do_not_fit_are_refused() {
    let fixture = Fixture::open("gemma4");
    let engine = &mut fixture.engine(limits(Workload::Batch(1), CONTEXT, 40), Speculation::default());
    let request = || fixture.request(&fixture.sources(0));
    let with_tokens =
        |tokens| Request { images: vec![ImageRun { tokens, columns: 2, ..request().images.remove(0) }], ..request() };
    for (request, problem) in [
        (request(), "must be read in one step, which takes 40"),
        (with_tokens(250..252), "cannot be an image"),
        (with_tokens(4..7), "cannot be an image"),
        (Request { score_prompt: true, ..request() }, "cannot be scored"),
    ] {
        let refusal = engine.submit(request).unwrap_err().to_string();
        assert!(refusal.contains(problem), "{refusal}");
    }
    let mut blind = crate::support::engine(data("qwen3"), backend(), limits(Workload::Batch(1), CONTEXT, 64)).0;
    assert!(blind.submit(request()).unwrap_err().to_string().contains("does not see images"));
}
