//! Qwen4's tables of n-grams, and its weights as ports to MLX store them.

use serde_json::{Map, Value, json};

use crate::architectures::{errors, score, tolerance};
use crate::support::{builder, copy_of, data, edited, set_key};

const FIXTURE: &str = "qwen4-exp";

fn lay_out_as_mlx(header: &mut Map<String, Value>) {
    for (name, mut tensor) in std::mem::take(header) {
        if name.ends_with(".conv1d.weight") {
            tensor["shape"].as_array_mut().unwrap().swap(1, 2);
        }
        header.insert(name.replace(".shard_", ".shards."), tensor);
    }
}

fn add_one_to_centred_norms(header: &Map<String, Value>, bytes: &mut [u8]) {
    let is_centred = |name: &str| name.contains("norm") && !name.contains("linear_attn");
    for (_, tensor) in header.iter().filter(|(name, _)| is_centred(name)) {
        let [start, end] = [0, 1].map(|at| tensor["data_offsets"][at].as_u64().unwrap() as usize);
        for bf16 in bytes[start..end].as_chunks_mut::<2>().0 {
            let sum = 1.0 + f32::from_bits(u32::from(u16::from_le_bytes(*bf16)) << 16);
            *bf16 = (((sum.to_bits() + 0x8000) >> 16) as u16).to_le_bytes();
        }
    }
}

#[test]
fn a_port_to_mlx_runs_whether_or_not_it_has_added_one_to_the_norms() {
    let centred = edited(FIXTURE, |header, _| lay_out_as_mlx(header));
    let found = errors(&score(builder(centred.path()), FIXTURE, &[512])[0], FIXTURE);
    assert!(found.are_within(tolerance(FIXTURE)), "{found:?}");

    let shifted = edited(FIXTURE, |header, bytes| {
        add_one_to_centred_norms(header, bytes);
        lay_out_as_mlx(header);
    });
    // The sums have been rounded to bf16. A norm that is off by one moves the mean by more than 0.3.
    let found = errors(&score(builder(shifted.path()), FIXTURE, &[512])[0], FIXTURE);
    assert!(found.mean < 0.03, "{found:?}");
}

#[test]
fn a_hash_or_a_table_that_does_not_match_the_config_is_refused() {
    let reseeded = copy_of(data(FIXTURE));
    set_key(reseeded.path().join("config.json"), "seed", json!(8));
    let cut = edited(FIXTURE, |header, _| {
        let last = "model.layers.0.ple.ple_embedding.ngram_embedding.shard_3.weight";
        let tensor = header.remove(last).unwrap();
        header.insert("unknown".into(), tensor);
    });
    for (folder, cause) in [(reseeded, "layer_multipliers` differs"), (cut, "shard_3.weight` is missing")] {
        let error = builder(folder.path()).load().err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
