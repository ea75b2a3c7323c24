use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::{Map, Value};
use ternion::{BackendKind, DeviceChoice, Model, ModelBuilder};
use ternion_cpu::CpuBackend;
use ternion_engine::{Blueprint, Engine, Event, Limits, Request, Workload};
use ternion_gpu::GpuBackend;
use ternion_models::Checkpoint;
use ternion_plan::{Backend, NoFuse};
use ternion_service::Prompter;
use ternion_wgpu::{Api, WgpuBackend};

pub const STORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../models/story-bitnet");
pub const FOX: &str = "Tell me a story about a brave fox.";

pub fn device() -> String {
    std::env::var("TERNION_TEST_DEVICE").unwrap_or("cpu".into())
}

pub fn backend() -> Box<dyn Backend> {
    let DeviceChoice::Named(kind, index) = device().parse().unwrap() else { panic!("the tests need a named device") };
    match kind {
        BackendKind::Cpu => Box::new(CpuBackend::new(Some(2), None).unwrap()),
        BackendKind::Cuda => Box::new(GpuBackend::cuda(index).unwrap()),
        BackendKind::Rocm => Box::new(GpuBackend::rocm(index).unwrap()),
        BackendKind::Metal => Box::new(WgpuBackend::open(Api::Metal, index).unwrap()),
        BackendKind::Vulkan => Box::new(WgpuBackend::open(Api::Vulkan, index).unwrap()),
        _ => panic!("the tests cannot open {kind}"),
    }
}

/// An engine for a model's folder.
pub fn engine(folder: impl AsRef<Path>, backend: Box<dyn Backend>, limits: Limits) -> (Engine, Prompter) {
    let checkpoint = Checkpoint::open(folder.as_ref()).unwrap();
    let plan = ternion_models::record(&checkpoint.config, &*checkpoint.weights).unwrap();
    let blueprint = Blueprint::new(plan, &*backend, limits).unwrap();
    (Engine::load(backend, blueprint).unwrap(), Prompter::open(&checkpoint.text, checkpoint.generation).unwrap())
}

/// The events of each request, when they run together.
pub fn outcomes<const N: usize>(engine: &mut Engine, requests: [Request; N]) -> [Vec<Event>; N] {
    let ids = requests.map(|request| engine.submit(request).unwrap());
    let mut events = Vec::new();
    while !engine.is_idle() {
        engine.step(&mut events).unwrap();
    }
    ids.map(|id| events.iter().filter(|(owner, _)| *owner == id).map(|(_, event)| event.clone()).collect())
}

pub fn limits(workload: Workload, context: usize, step_tokens: usize) -> Limits {
    let no_fuse = NoFuse::default();
    Limits {
        model_context: context,
        context: Some(context),
        workload,
        step_tokens,
        max_memory: None,
        free_memory: None,
        tower: Default::default(),
        no_fuse,
    }
}

/// The CPU rounds no input to bf16 unless a test sets `no_fuse` again, so that it can be held to f32.
pub fn builder(folder: impl AsRef<Path>) -> ModelBuilder {
    let model = Model::builder(folder.as_ref().to_str().unwrap()).no_fuse("bf16");
    model.device(device().parse::<DeviceChoice>().unwrap()).threads(2)
}

pub fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

/// A fixture's GGUF file, or else its folder.
pub fn model_in(folder: &Path) -> PathBuf {
    let gguf = ["model.gguf", "model-00002-of-00003.gguf"].map(|name| folder.join(name));
    gguf.into_iter().find(|path| path.exists()).unwrap_or(folder.into())
}

pub fn json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

pub fn ids(list: &Value) -> Vec<u32> {
    numbers(list).into_iter().map(|id| id as u32).collect()
}

/// How far some log-probabilities are from those expected.
#[derive(Clone, Copy, Debug)]
pub struct Errors {
    pub mean: f64,
    pub largest: f64,
}

impl Errors {
    /// A bound on the mean, with one on the largest to match. Errors of rounding have long tails, since some tokens'
    /// scores are far more sensitive than others.
    pub const fn with_mean(mean: f64) -> Self {
        Self { mean, largest: 8.0 * mean }
    }

    pub fn plus(self, other: Self) -> Self {
        Self { mean: self.mean + other.mean, largest: self.largest + other.largest }
    }

    pub fn between(got: &[f32], expected: &[f64]) -> Self {
        assert_eq!(got.len(), expected.len());
        let errors = got.iter().zip(expected).map(|(&got, expected)| (f64::from(got) - expected).abs());
        Self { mean: errors.clone().sum::<f64>() / got.len() as f64, largest: errors.fold(0.0, f64::max) }
    }

    pub fn are_within(self, tolerance: Self) -> bool {
        self.mean <= tolerance.mean && self.largest <= tolerance.largest
    }
}

/// Waits for something that another thread or process is about to do.
pub fn eventually(what: &str, mut has_happened: impl FnMut() -> bool) {
    let started = Instant::now();
    while !has_happened() {
        assert!(started.elapsed() < Duration::from_secs(60), "{what} never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A copy of a model that a test may damage.
pub fn copy_of(folder: impl AsRef<Path>) -> tempfile::TempDir {
    let copy = tempfile::Builder::new().prefix("modèle copié ").tempdir().unwrap();
    copy_into(folder.as_ref(), copy.path());
    copy
}

pub fn copy_into(folder: &Path, copy: &Path) {
    std::fs::create_dir_all(copy).unwrap();
    for entry in folder.read_dir().unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy_into(&entry.path(), &copy.join(entry.file_name())),
            false => drop(std::fs::copy(entry.path(), copy.join(entry.file_name())).unwrap()),
        }
    }
}

pub fn set_key(path: PathBuf, key: &str, value: Value) {
    let mut object = json(&path);
    object[key] = value;
    std::fs::write(path, object.to_string()).unwrap();
}

/// A copy of `model`, with the header of its weights and their bytes changed.
pub fn edited(model: &str, change: impl FnOnce(&mut Map<String, Value>, &mut [u8])) -> tempfile::TempDir {
    let copy = copy_of(data(model));
    let path = copy.path().join("model.safetensors");
    let mut bytes = std::fs::read(&path).unwrap();
    let length = u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    let (header, tensors) = bytes[8..].split_at_mut(length);
    let mut header = serde_json::from_slice(header).unwrap();
    change(&mut header, tensors);
    let header = Value::Object(header).to_string();
    std::fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), tensors].concat()).unwrap();
    copy
}

/// A copy of `model` in which one tensor starts with a NaN.
pub fn spoiled(model: &str, tensor: &str) -> tempfile::TempDir {
    edited(model, |header, bytes| {
        let start = header[tensor]["data_offsets"][0].as_u64().unwrap() as usize;
        bytes[start..][..4].fill(0xff);
    })
}
