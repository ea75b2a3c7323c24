//! Models over several devices. The GPUs here are the CPU under another name, so the results must be those of one device.
//! The families are also run on any GPU that the tests are given.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use ternion_cpu::CpuBackend;
use ternion_engine::{Blueprint, DeviceBudget, Engine, Event, Limits, Portion, Request, Speculation, Spill, Workload};
use ternion_models::{Checkpoint, ModelConfig, RandomFormat, RandomWeights};
use ternion_plan::{Backend, Error, Plan};

use crate::architectures::tolerance;
use crate::limited::Limited;
use crate::speculation::{self, OWN_HEAD};
use crate::support::{Errors, backend, data, device, json, limits, model_in, numbers, outcomes};

const CONTEXT: usize = 512;

fn record(name: &str) -> Plan {
    let checkpoint = Checkpoint::open(&model_in(&data(name))).unwrap();
    ternion_models::record(&checkpoint.config, &*checkpoint.weights).unwrap()
}

fn gpu() -> Box<dyn Backend> {
    Box::new(Limited::new(|_| true))
}

pub fn borrower(plan: &Plan) -> Limited {
    let mut gpu = Limited::new(|_| true);
    gpu.lendable = Some(plan.graph.matrices().to_vec());
    gpu
}

fn cpu() -> Box<dyn Backend> {
    Box::new(CpuBackend::new(Some(2), None).unwrap())
}

/// A model over some devices.
#[derive(Default)]
struct Spread {
    budgets: Vec<u64>,
    spill: Spill,
    speculation: Speculation,
}

impl Spread {
    fn plan(&self, plan: &Plan, backends: &[Box<dyn Backend>], limits: Limits) -> ternion_engine::Result<Blueprint> {
        let device = |(index, backend)| DeviceBudget {
            backend,
            max_memory: self.budgets.get(index).copied(),
            free_memory: Some(1 << 40),
        };
        let devices = Vec::from_iter(backends.iter().map(|backend| &**backend).enumerate().map(device));
        Blueprint::spread(plan.clone(), self.speculation.clone(), &devices, self.spill, limits)
    }

    fn load(&self, plan: &Plan, backends: Vec<Box<dyn Backend>>, limits: Limits) -> (Engine, Vec<Portion>) {
        let blueprint = self.plan(plan, &backends, limits).unwrap();
        let portions = blueprint.portions.clone();
        (Engine::load_on(backends, blueprint).unwrap(), portions)
    }
}

/// Over two GPUs, over a GPU that is short of memory and the CPU, and with all experts on the CPU. The last two also
/// have the CPU's weights streamed.
pub fn each_way(
    plan: &Plan,
    limits: Limits,
    speculation: &Speculation,
    gpu: &dyn Fn() -> Box<dyn Backend>,
) -> Vec<Engine> {
    let usual = || Spread { speculation: speculation.clone(), ..Spread::default() };
    let (two, portions) = usual().load(plan, vec![gpu(), gpu()], limits);
    // In a real GPU's packing, a fixture's head may outweigh all of its layers.
    assert!(portions[1].layers > 0 && (portions[0].layers > 0 || device() != "cpu"), "{portions:?}");
    let mut engines = vec![two];

    let whole = usual().plan(plan, &[gpu()], limits).unwrap().memory.total();
    for streams in [false, true] {
        let spill = Spill { cpu_experts: None, streams: Some(streams) };
        let with_budget = |bytes| Spread { budgets: vec![bytes], spill, ..usual() };
        let backends = vec![gpu(), cpu()];
        let layers_moved =
            |bytes| with_budget(bytes).plan(plan, &backends, limits).ok().map(|it| it.portions[1].layers);
        // The largest budget that moves any. Beside a real GPU's working memory, a fixture's layers leave a narrow range.
        let (mut budget, mut too_much) = (0, 2 * whole);
        while too_much - budget > 1000 {
            let middle = budget.midpoint(too_much);
            *(if layers_moved(middle) == Some(0) { &mut too_much } else { &mut budget }) = middle;
        }
        // A real GPU needs as much room to borrow the layers of a small fixture as to hold them. So does any, for the tiny ones that see.
        if layers_moved(budget).is_some() {
            let (short, portions) = with_budget(budget).load(plan, backends, limits);
            assert!(portions[0].memory.total() <= budget && portions[0].streams_from.is_some() == streams);
            engines.push(short);
        } else {
            assert!(streams && (device() != "cpu" || plan.inputs.given_embeddings.is_some()));
        }

        let spill = Spill { cpu_experts: Some(usize::MAX), ..spill };
        let (beside, portions) = Spread { spill, ..usual() }.load(plan, vec![gpu(), cpu()], limits);
        assert!(portions[0].expert_layers == 0 && portions[1].layers == 0);
        assert_eq!(portions[0].streams_from.is_some(), streams && portions[1].expert_layers > 0);
        engines.extend((portions[1].expert_layers > 0).then_some(beside));
    }
    engines
}

/// A test for each, since a GPU takes long to compile their kernels.
mod each_kind_of_family {
    macro_rules! fixtures {
        ($($test:ident: $name:literal,)+) => {$(
            #[test]
            fn $test() {
                super::assert_scores_as_its_reference_however_it_is_spread($name);
            }
        )+};
    }

    fixtures! {
        qwen3: "qwen3",
        gemma3: "gemma3",
        gemma4_e: "gemma4-e",
        gpt2: "gpt2",
        phi3_long: "phi3-long",
        ternary_unpacked: "ternary-unpacked",
        qwen3_moe: "qwen3-moe",
        qwen2_moe: "qwen2-moe",
        gpt_oss: "gpt-oss",
        gemma4_moe: "gemma4-moe",
        mlx_mixtral: "mlx-mixtral",
        mamba2: "mamba2",
        granitehybrid_moe: "granitehybrid-moe",
        qwen3_next: "qwen3-next",
        qwen4_exp: "qwen4-exp",
        inkling: "inkling",
        lfm2_moe: "lfm2-moe",
        deepseek_v3: "deepseek-v3",
        glm4_moe: "glm4-moe",
        glm4_moe_lite: "glm4-moe-lite",
        minimax_m2: "minimax-m2",
        mistral4: "mistral4",
        nemotron_h_moe: "nemotron-h-moe",
        gguf_qwen3_moe_iq: "gguf-qwen3-moe-iq",
    }
}

fn assert_scores_as_its_reference_however_it_is_spread(name: &str) {
    let expected = json(data(name).join("expected.json"));
    let letter = |letter| "abcdefghijklmnopqrstuvwxyz ,.".find(letter).unwrap() as u32;
    let tokens = Vec::from_iter(expected["text"].as_str().unwrap().chars().map(letter));
    let limits = limits(Workload::Batch(1), CONTEXT, CONTEXT);
    let plan = record(name);
    let gpu = || if device() == "cpu" { Box::new(borrower(&plan)) } else { backend() };
    let engines = each_way(&plan, limits, &Speculation::default(), &gpu);
    for (way, mut engine) in engines.into_iter().enumerate() {
        // The first is long enough for the devices to work on two chunks at once.
        for chunk in [CONTEXT, 40, 7].into_iter().chain((device() == "cpu").then_some(1)) {
            let logprobs = engine.score(&tokens, chunk, drop).unwrap().logprobs;
            let errors = Errors::between(&logprobs, &numbers(&expected["logprobs"]));
            assert!(errors.are_within(tolerance(name)), "{name}, way {way}, chunks of {chunk}: {errors:?}");
        }
    }
}

/// The tokens of three requests together, and then of one that goes on from a cached prefix.
fn answers(engine: &mut Engine) -> Vec<Vec<u32>> {
    let request = |length: u32| Request {
        prompt: (0..length).map(|at| at * at % 23).collect(),
        max_tokens: 12,
        ..Request::default()
    };
    let tokens = |events: Vec<Event>| {
        events
            .into_iter()
            .filter_map(|event| if let Event::Token(token, _) = event { Some(token) } else { None })
            .collect()
    };
    let together = outcomes(engine, [5, 310, 150].map(request));
    let later = outcomes(engine, [request(330)]);
    assert!(engine.activity().cached_tokens >= 256);
    together.into_iter().chain(later).map(tokens).collect()
}

#[test]
fn batches_cached_prefixes_and_drafts_give_the_tokens_of_one_device() {
    // Streaming lengthens steps of the usual size, whose working memory would outweigh a fixture's layers.
    let limits = limits(Workload::Service { sequences: Some(3) }, CONTEXT, Limits::STEP_TOKENS / 2);
    let plain = [("qwen3-next", None), ("gemma3", None), ("inkling", None)];
    let heads = [
        ("heads/mtp-moe", Some(OWN_HEAD)),
        ("heads/mtp-streams", Some(OWN_HEAD)),
        ("heads/assistant", Some("heads/assistant/head")),
        ("heads/eagle3", Some("heads/eagle3/plain")),
    ];
    for (name, draft) in plain.into_iter().chain([("qwen2-moe", Some("qwen3"))]).chain(heads) {
        let expected = answers(&mut Spread::default().load(&record(name), vec![cpu()], limits).0);
        let (plan, draft_model) = speculation::record(name, draft);
        let speculation = Speculation { prompt_lookup: draft.is_some(), draft_model, draft_tokens: Some(2) };
        for (way, mut engine) in
            each_way(&plan, limits, &speculation, &|| Box::new(borrower(&plan))).into_iter().enumerate()
        {
            assert_eq!(answers(&mut engine), expected, "{name}, way {way}");
        }
    }
}

#[test]
fn a_gpu_gives_up_tables_then_experts_then_layers_and_stays_within_its_budget() {
    let config = ModelConfig::preset("qwen3-30b-a3b").unwrap();
    let format = RandomFormat::Affine(ternion_models::Bits::Four);
    let plan = ternion_models::record(&config, &RandomWeights::new(format, format)).unwrap();
    let (backends, limits) = ([gpu(), cpu()], limits(Workload::Batch(1), 8192, CONTEXT));
    let on_the_gpu = |megabytes: u64| {
        let spread = Spread { budgets: vec![megabytes * 1_000_000], ..Spread::default() };
        let [gpu, cpu] = &spread.plan(&plan, &backends, limits).unwrap().portions[..] else { unreachable!() };
        assert_eq!([gpu.layers + cpu.layers, gpu.expert_layers + cpu.expert_layers], [48; 2]);
        // One more layer's experts would not have fitted.
        let spare = spread.budgets[0].checked_sub(gpu.memory.total()).expect("it is within its budget");
        assert!(cpu.memory.total() == 0 || spare < 400_000_000, "{spare}");
        (gpu.layers, gpu.expert_layers)
    };
    assert_eq!(on_the_gpu(24_000), (48, 48));
    assert!(matches!(on_the_gpu(6000), (48, 10..=14)));
    assert!(matches!(on_the_gpu(1000), (10..=40, 0)));

    let short = Spread { budgets: vec![6_000_000_000, 4_000_000_000], ..Spread::default() };
    let refusal = short.plan(&plan, &backends, limits).err().unwrap().to_string();
    assert!(
        ["take about 1", "6000 MB on vulkan:0 and 4000 MB on cpu"].iter().all(|it| refusal.contains(it)),
        "{refusal}"
    );
}

#[test]
fn weights_are_streamed_for_steps_that_pay_for_it_unless_decode_would_lose_much() {
    let format = RandomFormat::Affine(ternion_models::Bits::Four);
    let streams_from = |preset: &str, megabytes: u64| {
        let config = ModelConfig::preset(preset).unwrap();
        let plan = ternion_models::record(&config, &RandomWeights::new(format, format)).unwrap();
        let spread = Spread { budgets: vec![megabytes * 1_000_000], ..Spread::default() };
        let mut gpu = borrower(&plan);
        gpu.loan_slots = 2;
        let backends = [Box::new(gpu), cpu()];
        let gpu = spread.plan(&plan, &backends, limits(Workload::Batch(1), 8192, CONTEXT)).unwrap().portions.remove(0);
        assert!(gpu.memory.total() <= spread.budgets[0]);
        gpu.streams_from
    };
    // A token takes one expert in 16, and a weight has 4.5 bits.
    assert_eq!(streams_from("qwen3-30b-a3b", 6000), Some(40 * 16 * 9 / 16));
    assert_eq!(streams_from("llama-8b", 3000), Some(32));
    assert_eq!(streams_from("llama-8b", 5000), None);
}

#[test]
fn only_a_long_step_brings_the_cpus_layers_and_each_of_them_once() {
    let (plan, brought) = (record("qwen3-moe"), Arc::new(Mutex::new(Vec::new())));
    let (mut gpu, noted) = (borrower(&plan), brought.clone());
    gpu.on_bring = Box::new(move |layer| noted.lock().unwrap().push(layer));
    let spread = Spread { spill: Spill { cpu_experts: Some(usize::MAX), streams: Some(true) }, ..Spread::default() };
    let (mut engine, portions) =
        spread.load(&plan, vec![Box::new(gpu), cpu()], limits(Workload::Batch(1), CONTEXT, CONTEXT));
    engine.score(&[1; 100], 31, drop).unwrap();
    assert!(brought.lock().unwrap().is_empty());
    engine.score(&[1; 400], CONTEXT, drop).unwrap();
    assert_eq!(*brought.lock().unwrap(), Vec::from_iter(0..portions[1].expert_layers));
}

#[test]
fn a_streamed_step_leaves_the_cpu_no_attention() {
    let format = RandomFormat::Affine(ternion_models::Bits::Four);
    let plan = ternion_models::record(&ModelConfig::preset("llama-8b").unwrap(), &RandomWeights::new(format, format));
    let plan = plan.unwrap();
    let spread = Spread { budgets: vec![2_500_000_000], ..Spread::default() };
    let backends = [Box::new(borrower(&plan)), cpu()];
    let blueprint = spread.plan(&plan, &backends, limits(Workload::Batch(1), 8192, CONTEXT)).unwrap();
    let attends_on_the_cpu = |is_streamed: bool| {
        let programs = blueprint.programs.iter().filter(|it| it.streaming.is_some() == is_streamed);
        programs.flat_map(|it| it.placed_steps()).any(|(device, step)| device == 1 && step.op.name() == "attention")
    };
    assert_eq!([false, true].map(attends_on_the_cpu), [true, false]);
}

#[test]
fn devices_work_on_a_long_step_in_chunks_and_one_that_fails_is_named() {
    let steps = Arc::new(AtomicUsize::new(0));
    let (mut second, counted) = (Limited::new(|_| true), steps.clone());
    second.before_step =
        Box::new(
            move || if counted.fetch_add(1, SeqCst) < 3 { Ok(()) } else { Err(Error::Device("it is lost".into())) },
        );
    let limits = limits(Workload::Batch(1), CONTEXT, CONTEXT);
    let (mut engine, _) = Spread::default().load(&record("qwen3"), vec![cpu(), Box::new(second)], limits);
    engine.score(&[1; 400], CONTEXT, drop).unwrap();
    assert_eq!(steps.load(SeqCst), 3);
    assert_eq!(engine.score(&[1; 400], CONTEXT, drop).unwrap_err().to_string(), "vulkan:0: it is lost");
}
