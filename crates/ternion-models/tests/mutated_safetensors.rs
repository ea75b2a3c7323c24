//! Whatever a safetensors header says, it is refused or read: nothing panics, and nothing large is allocated on its word.

mod folders;
mod watched;

use std::fs;
use std::path::Path;

use fastrand::Rng;
use folders::{copy_of, fixtures};
use serde_json::{Map, Value, json};
use ternion_formats::adapter::Adapted;
use ternion_models::{Checkpoint, record};

const DTYPES: [(&str, usize); 10] = [
    ("F64", 8),
    ("I64", 8),
    ("F32", 4),
    ("U32", 4),
    ("I32", 4),
    ("F16", 2),
    ("BF16", 2),
    ("U8", 1),
    ("I8", 1),
    ("F8_E4M3", 1),
];

#[derive(Clone)]
struct Tensor {
    name: String,
    dtype: (&'static str, usize),
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

fn parse(file: &[u8]) -> Vec<Tensor> {
    let (len, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
    let tensor = |(name, entry): (String, Value)| {
        let sizes = |key| serde_json::from_value::<Vec<usize>>(entry.get(key)?.clone()).ok();
        let shape = sizes("shape")?;
        let offsets = sizes("data_offsets")?;
        let dtype = DTYPES.into_iter().find(|&(dtype, _)| entry["dtype"] == dtype).unwrap();
        Some(Tensor { name, dtype, shape, bytes: data[offsets[0]..offsets[1]].into() })
    };
    serde_json::from_slice::<Map<_, _>>(header).unwrap().into_iter().filter_map(tensor).collect()
}

/// The header, and data that fits it, so that a changed tensor gets past the format's own checks.
fn lay_out(tensors: &[Tensor]) -> (Value, Vec<u8>) {
    let mut header = json!({});
    let mut data = Vec::new();
    for Tensor { name, dtype: (dtype, size), shape, bytes } in tensors {
        let start = data.len();
        let len = shape.iter().product::<usize>() * size;
        data.extend(bytes.iter().cycle().take(len));
        data.resize(start + len, 0);
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, start + len]});
    }
    (header, data)
}

fn mutate_tensor(rng: &mut Rng, tensors: &mut Vec<Tensor>) {
    let [index, other] = [(); 2].map(|()| rng.usize(..tensors.len()));
    let other = tensors[other].clone();
    let tensor = &mut tensors[index];
    match (rng.u8(..9), rng.choice(&mut tensor.shape)) {
        (0, Some(size)) => *size = rng.choice([0, 1, *size / 2, *size + 1, *size * 2]).unwrap(),
        (1, _) => tensor.shape.insert(rng.usize(..=tensor.shape.len()), rng.usize(..3)),
        (2, _) => tensor.shape.truncate(rng.usize(..2)),
        (3, _) => rng.shuffle(&mut tensor.shape),
        (4, _) => tensor.dtype = rng.choice(DTYPES).unwrap(),
        (5, _) => tensor.bytes = vec![rng.choice([0, 0x7f, 0xff]).unwrap()],
        (6, _) => *tensor = Tensor { name: tensor.name.clone(), ..other },
        (7, _) => {
            let suffix = rng.choice(["bias", "biases", "scales", "weight_scale"]).unwrap();
            let sibling = Tensor { name: tensor.name.replace(".weight", &format!(".{suffix}")), ..other };
            tensors.retain(|tensor| tensor.name != sibling.name);
            tensors.push(sibling);
        }
        _ => drop(tensors.remove(index)),
    }
}

/// A file with some tensors changed, and at times with a number or a byte that does not fit the rest.
fn mutate(rng: &mut Rng, mut tensors: Vec<Tensor>) -> (Value, Vec<u8>) {
    (0..rng.u8(..3)).for_each(|_| mutate_tensor(rng, &mut tensors));
    let (mut header, data) = lay_out(&tensors);
    if rng.u8(..8) == 0 {
        let list = &mut header[&rng.choice(&tensors).unwrap().name][rng.choice(["shape", "data_offsets"]).unwrap()];
        *list = json!([u64::MAX >> rng.u32(..64), u64::MAX >> rng.u32(..64)]);
    }
    let text = header.to_string();
    let mut file = [&(text.len() as u64).to_le_bytes(), text.as_bytes(), &data].concat();
    match rng.u8(..16) {
        0 => file[rng.usize(..8)] = 1 << rng.u8(..8),
        1 => file[rng.usize(8..8 + text.len())] = rng.u8(..),
        2 => file.truncate(rng.usize(..file.len())),
        _ => {}
    }
    (header, file)
}

/// Whether the model was recorded, and every matrix read.
fn load(folder: &Path) -> bool {
    let plan = Checkpoint::open(folder).ok().and_then(|it| record(&it.config, &*it.weights).ok());
    plan.is_some_and(|plan| plan.graph.matrices().iter().all(|matrix| matrix.read().is_ok()))
}

#[test]
fn a_mutated_header_is_refused_or_read() {
    let mut rng = Rng::with_seed(0);
    let mut outcomes = Vec::new();
    for (folder, _) in fixtures() {
        let copy = copy_of(&folder);
        let paths = copy.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
        let path = paths.filter(|path| path.extension().is_some_and(|it| it == "safetensors")).min().unwrap();
        let tensors = parse(&fs::read(&path).unwrap());
        for round in 0..watched::rounds() {
            let (header, file) = mutate(&mut rng, tensors.clone());
            fs::write(&path, file).unwrap();
            let input = format_args!("{} and {header}, in round {round}", folder.display());
            outcomes.push(watched::survive(|| load(copy.path()), input));
        }
    }
    watched::assert_mixed(&outcomes);
}

#[test]
fn a_mutated_adapter_is_refused_or_read() {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../ternion/tests/data");
    let mut rng = Rng::with_seed(0);
    let mut outcomes = Vec::new();
    for (name, base) in [("qwen3", "qwen3"), ("mlx-qwen3", "qwen3"), ("qwen3.5-moe", "gguf-qwen3.5-moe/model.gguf")] {
        let (original, base) = (data.join("adapters").join(name), data.join(base));
        let copy = copy_of(&original);
        let path =
            copy.path().join(if name == "mlx-qwen3" { "adapters.safetensors" } else { "adapter_model.safetensors" });
        let tensors = parse(&fs::read(&path).unwrap());
        let load = || {
            let Checkpoint { config, weights, .. } = Checkpoint::open(&base).ok()?;
            let [changed, whole] = [copy.path(), &original].map(|path| config.open_adapter(&*weights, path).ok());
            let adapted = Adapted::new(&*weights, vec![(changed?, None), (whole?, None)]);
            let plan = record(&config, &adapted).ok()?;
            plan.graph.matrices().iter().try_for_each(|matrix| matrix.read().map(drop)).ok()
        };
        for round in 0..4 * watched::rounds() {
            let (header, file) = mutate(&mut rng, tensors.clone());
            fs::write(&path, file).unwrap();
            outcomes.push(watched::survive(|| load().is_some(), format_args!("{name} and {header}, in round {round}")));
        }
    }
    watched::assert_mixed(&outcomes);
}
