//! Vision towers, from an image's file to its features, against transformers.

use std::path::{Path, PathBuf};

use serde_json::json;
use ternion_engine::{Encoder, EncoderBlueprint, EncoderInput, Limits, Workload};
use ternion_image::Image;
use ternion_models::{Checkpoint, TowerInput, VisionTower};

use crate::support::{backend, copy_of, data, edited, json, limits, numbers, set_key};

/// As a share of the features' norm. Keys and values are f16, a GPU rounds inputs to that too, and a few pixels may be a level apart.
const TOLERANCE: f64 = 2e-3;

pub const PICTURES: [&str; 2] = ["wide.png", "tall.png"];
pub const FAMILIES: [&str; 9] =
    ["smolvlm", "gemma3", "mistral3", "qwen3-vl", "qwen3-vl-moe", "qwen3.5", "gemma4", "gemma4-e", "gemma4-unified"];

/// The fixture `name`, as llama.cpp's converter wrote it.
pub fn gguf(name: &str) -> PathBuf {
    data("towers").join(name).join("gguf/tiny-F16.gguf")
}

/// A folder, or a GGUF file with its mmproj.
pub fn open(model: &Path) -> (Checkpoint, VisionTower) {
    let mut checkpoint = Checkpoint::open(model).unwrap();
    ternion_hub::find_mmproj(model).filter(|_| model.is_file()).iter().for_each(|path| checkpoint.use_mmproj(path));
    let tower = checkpoint.tower.take().unwrap().unwrap();
    (checkpoint, tower)
}

/// For each of the pictures, its cells across a view, and its features. All of their views go through the tower in one call.
pub fn features(tower: &VisionTower, step_tokens: usize, no_fuse: &str) -> [(usize, Vec<f32>); 2] {
    let (processor, backend) = (tower.spec.processor, backend());
    let limits = limits(Workload::Batch(1), processor.most_patches(), step_tokens);
    let limits = Limits { no_fuse: no_fuse.parse().unwrap(), ..limits };
    let blueprint = EncoderBlueprint::new(tower.record().unwrap(), &*backend, limits).unwrap();
    let mut encoder = Encoder::load(backend, blueprint, usize::MAX).unwrap();

    let images = PICTURES.map(|name| Image::new(std::fs::read(data("towers").join(name)).unwrap()).unwrap());
    let views = images.iter().flat_map(|image| processor.views(&image.pixels().unwrap()));
    let inputs = Vec::from_iter(views.map(|view| tower.spec.input(&view)));
    let inputs = inputs.iter().map(|TowerInput { tokens, types, coordinates, patches }| EncoderInput {
        tokens,
        types,
        coordinates,
        patches,
        ..EncoderInput::default()
    });
    let mut of_views = encoder.encode(&Vec::from_iter(inputs)).unwrap().into_iter();
    images.map(|image| processor.layout(image.size())).map(|layout| {
        (layout.view.width / processor.cell(), of_views.by_ref().take(layout.views()).flatten().collect())
    })
}

fn assert_matches(model: &Path, step_tokens: usize, no_fuse: &str) {
    let (_, tower) = open(model);
    let folder = model.ancestors().find(|folder| folder.join("expected.json").exists()).unwrap();
    for (name, (_, got)) in PICTURES.into_iter().zip(features(&tower, step_tokens, no_fuse)) {
        let expected = numbers(&json(folder.join("expected.json"))[name]);
        assert_eq!(got.len(), expected.len(), "{model:?}, {name}");
        let squares: f64 = got.iter().zip(&expected).map(|(&got, it)| (f64::from(got) - it).powi(2)).sum();
        let error = (squares / expected.iter().map(|it| it * it).sum::<f64>()).sqrt();
        assert!(error < TOLERANCE, "{model:?}, {name}, in steps of {step_tokens}: {error}");
    }
}

#[test]
fn each_kind_gives_the_references_features() {
    for name in FAMILIES {
        assert_matches(&data("towers").join(name), 512, "");
        assert_matches(&data("towers").join(name), 80, "all");
        assert_matches(&gguf(name), 512, "");
    }
}

#[test]
fn mlx_has_other_names_and_its_colours_last() {
    let copy = edited("towers/qwen3.5", |header, bytes| {
        let kernel = &mut header["model.visual.patch_embed.proj.weight"];
        kernel["shape"] = json!([24, 2, 4, 4, 3]);
        let [start, end] = [0, 1].map(|it| kernel["data_offsets"][it].as_u64().unwrap() as usize);
        for row in bytes[start..end].as_chunks_mut::<2>().0.as_chunks_mut::<96>().0 {
            *row = std::array::from_fn(|at| row[at % 3 * 32 + at / 3]);
        }
        let renamed = std::mem::take(header).into_iter();
        *header = renamed.map(|(name, tensor)| (name.replace("model.visual.", "vision_tower."), tensor)).collect();
    });
    assert_matches(copy.path(), 512, "");
}

#[test]
fn an_older_mmproj_has_the_names_of_its_up_and_down_projections_swapped() {
    let copy = copy_of(data("towers/smolvlm"));
    let path = copy.path().join("gguf/mmproj-tiny-F16.gguf");
    let mut bytes = std::fs::read(&path).unwrap();
    // A name follows its length, and each swap moves the rest of the header by two bytes one way and then back.
    let spelled = |name: String| [&(name.len() as u64).to_le_bytes(), name.as_bytes()].concat();
    for (layer, part) in [(0, "weight"), (0, "bias"), (1, "weight"), (1, "bias")] {
        let [up, down] = ["up", "down"].map(|it| spelled(format!("v.blk.{layer}.ffn_{it}.{part}")));
        let mut places = [(&up, &down), (&down, &up)]
            .map(|(old, new)| (bytes.windows(old.len()).position(|it| it == old).unwrap(), old.len(), new));
        places.sort();
        places.into_iter().rev().for_each(|(at, length, new)| drop(bytes.splice(at..at + length, new.clone())));
    }
    std::fs::write(path, bytes).unwrap();
    assert_matches(&copy.path().join("gguf/tiny-F16.gguf"), 512, "");
}

#[test]
fn a_setting_that_is_not_applied_or_does_not_fit_is_refused_by_name() {
    assert!(Checkpoint::open(&data("qwen3")).unwrap().tower.is_none());
    for (name, file, key, value) in [
        ("gemma3", "preprocessor_config.json", "do_pan_and_scan", json!(true)),
        ("gemma3", "preprocessor_config.json", "resample", json!(0)),
        ("gemma3", "config.json", "mm_tokens_per_image", json!(100)),
        ("smolvlm", "config.json", "scale_factor", json!(4)),
        ("smolvlm", "preprocessor_config.json", "max_image_size", json!({"longest_edge": 32})),
        ("mistral3", "config.json", "vision_feature_layer", json!(-2)),
        ("qwen3.5", "preprocessor_config.json", "image_std", json!([0.5, 0.0, 0.5])),
        ("gemma4", "preprocessor_config.json", "max_soft_tokens", json!(280)),
    ] {
        let copy = copy_of(data("towers").join(name));
        set_key(copy.path().join(file), key, value);
        let refusal = Checkpoint::open(copy.path()).unwrap().tower.unwrap().err().unwrap().to_string();
        assert!(refusal.contains(&format!("{file}: `{key}`")), "{refusal}");
    }
}
