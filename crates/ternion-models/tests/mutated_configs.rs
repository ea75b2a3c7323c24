//! Whatever a config says, it is refused or recorded: nothing panics, and nothing large is allocated on its word.

mod folders;
mod watched;

use std::fs;
use std::path::Path;

use fastrand::Rng;
use folders::{copy_of, fixtures};
use serde_json::{Map, Value, json};
use ternion_models::{Bits, Checkpoint, ModelConfig, RandomFormat, RandomWeights, record};

/// Every key and its value, at any depth.
fn entries(value: &Value) -> Vec<(&String, &Value)> {
    let members = value.as_object().into_iter().flatten();
    members.flat_map(|(key, value)| [(key, value)].into_iter().chain(entries(value))).collect()
}

/// Drops, grafts or changes one entry, of `object` or of one inside it.
fn mutate(rng: &mut Rng, object: &mut Map<String, Value>, grafts: &[(&String, &Value)]) {
    let &(foreign_key, foreign_value) = rng.choice(grafts).unwrap();
    let key = rng.choice(object.keys()).filter(|_| rng.u8(..4) > 0).unwrap_or(foreign_key).clone();
    if let Some(Value::Object(inner)) = object.get_mut(&key).filter(|_| rng.u8(..4) > 0) {
        return mutate(rng, inner, grafts);
    }
    let odd = json!([null, true, false, -1, 1e-320, 1e300, 0.5, u64::MAX, "", [], [[0]], {}, {"__float__": "NaN"}]);
    match rng.u8(..6) {
        0 => object.remove(&key),
        1 => object.insert(key, rng.choice(odd.as_array().unwrap()).unwrap().clone()),
        2 => object.insert(key, rng.u64(..10).into()),
        3 => object.insert(key, ((1 << rng.u32(..26)) + rng.i64(-1..=1)).into()),
        _ => object.insert(foreign_key.clone(), foreign_value.clone()),
    };
}

/// Whether the config in `folder` was recorded with the weights beside it, and with random ones.
fn load(folder: &Path, config: &Value, format: RandomFormat) -> [bool; 2] {
    let stored = Checkpoint::open(folder).is_ok_and(|it| record(&it.config, &*it.weights).is_ok());
    let is_deep = entries(config).iter().any(|&(key, value)| key == "num_hidden_layers" && value.as_u64() > Some(64));
    let shape = ModelConfig::read_shape(&folder.join("config.json")).ok().filter(|_| !is_deep);
    [stored, shape.is_some_and(|config| record(&config, &RandomWeights::new(format, format)).is_ok())]
}

#[test]
fn a_mutated_config_is_refused_or_recorded() {
    let fixtures = fixtures();
    let grafts: Vec<_> = fixtures.iter().flat_map(|(_, config)| entries(config)).collect();
    let mut rng = Rng::with_seed(0);
    let mut outcomes = Vec::new();
    for (folder, original) in &fixtures {
        let copy = copy_of(folder);
        for _ in 0..watched::rounds() {
            let mut config = original.clone();
            (0..rng.u8(1..5)).for_each(|_| mutate(&mut rng, config.as_object_mut().unwrap(), &grafts));
            fs::write(copy.path().join("config.json"), config.to_string()).unwrap();
            let format = rng.choice([RandomFormat::Ternary, RandomFormat::Affine(Bits::Four), RandomFormat::Bf16]);
            let read = || load(copy.path(), &config, format.unwrap());
            outcomes.push(watched::survive(read, format_args!("{} and {config}", folder.display())));
        }
    }
    for weights in 0..2 {
        watched::assert_mixed(&Vec::from_iter(outcomes.iter().map(|recorded| recorded[weights])));
    }
}
