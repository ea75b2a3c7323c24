//! A tiny embedder or reranker of each family, against what sentence-transformers gave in f32.

use std::path::Path;

use serde_json::{Value, json};
use ternion::{Embedder, EncodeOptions, ModelBuilder};

use crate::support::{STORY, builder, copy_of, data, device, json, numbers, set_key};

fn texts() -> (Vec<String>, Value) {
    let all = json(data("encoders/texts.json"));
    (serde_json::from_value(all["texts"].clone()).unwrap(), all)
}

fn length(vector: impl Iterator<Item = f64>) -> f64 {
    vector.map(|it| it * it).sum::<f64>().sqrt()
}

/// A score counts as a vector of one number. `key` names one of the fixture's lists of results.
fn assert_as_expected(got: Vec<Vec<f32>>, name: &str, key: &str) {
    assert_within(if device() == "cpu" { "attention_drift" } else { "drift" }, got, name, key);
}

/// `attention_drift` is how far the reference moved with keys and values in f16, and `drift` with its products' inputs rounded too.
fn assert_within(drift: &str, got: Vec<Vec<f32>>, name: &str, key: &str) {
    let all = json(data("encoders").join(name).join("expected.json"));
    let tolerance = 3.0 * all[drift].as_f64().unwrap();
    let expected = all[key].as_array().unwrap();
    assert_eq!(got.len(), expected.len());
    for (index, (got, expected)) in got.iter().zip(expected.iter().map(numbers)).enumerate() {
        assert_eq!(got.len(), expected.len());
        let distance = length(got.iter().zip(&expected).map(|(&got, expected)| f64::from(got) - expected));
        println!("{name}, {key} text {index}: {distance:.6} of {tolerance:.6}");
        assert!(distance <= tolerance, "{name} differs by too much");
    }
}

/// The fixture's folder fused and not, and its GGUF file if it has one. With each comes whether it is the folder.
fn forms(name: &str, has_gguf: bool) -> Vec<(ModelBuilder, bool)> {
    let folder = data("encoders").join(name);
    let file = has_gguf.then(|| (builder(folder.with_extension("gguf")), false));
    [(builder(&folder), true), (builder(&folder).no_fuse("all"), true)].into_iter().chain(file).collect()
}

fn assert_embeds(name: &str, has_gguf: bool) {
    let (texts, all) = texts();
    let rounding = builder(data("encoders").join(name)).no_fuse("").load_embedder().unwrap();
    assert_within("drift", rounding.embed(&texts).unwrap(), name, "plain");
    for (model, is_folder) in forms(name, has_gguf) {
        let embedder = model.load_embedder().unwrap();
        assert_as_expected(embedder.embed(&texts).unwrap(), name, "plain");
        assert_as_expected(texts.iter().flat_map(|text| embedder.embed(&[text]).unwrap()).collect(), name, "plain");
        // GGUF has no prompts, and no limit but that of the positions.
        let options = EncodeOptions::default();
        let query = if is_folder { options.clone().prompt_name("query") } else { options.clone().prompt("query: ") };
        assert_as_expected(embedder.embed_with(&texts, &query).unwrap(), name, "query");
        if is_folder {
            let long = [all["long"].as_str().unwrap()];
            assert_as_expected(embedder.embed_with(&long, &options.truncate(true)).unwrap(), name, "long");
        }
    }
}

fn assert_reranks(name: &str, has_gguf: bool) {
    let (texts, all) = texts();
    let [query, long] = ["query", "long"].map(|key| all[key].as_str().unwrap());
    let as_vectors = |scores: Vec<f32>| scores.into_iter().map(|score| vec![score]).collect();
    for (model, is_folder) in forms(name, has_gguf) {
        let reranker = model.load_reranker().unwrap();
        assert_as_expected(as_vectors(reranker.score(query, &texts).unwrap()), name, "plain");
        assert!(reranker.score(query, &[long]).is_err());
        let cut = reranker.score_with(query, &[long], &EncodeOptions::default().truncate(true)).unwrap();
        // Qwen's model card has no reference for a text that is cut.
        if is_folder && !name.starts_with("qwen3") {
            assert_as_expected(as_vectors(cut), name, "long");
        }
    }
}

macro_rules! fixtures {
    ($($test:ident: $check:ident($name:literal, $has_gguf:literal),)*) => {$(
        #[test]
        fn $test() {
            $check($name, $has_gguf);
        }
    )*};
}

fixtures! {
    bert: assert_embeds("bert", true),
    bert_with_every_other_module: assert_embeds("bert-modules", false),
    xlm_roberta: assert_embeds("xlm-roberta", true),
    mpnet: assert_embeds("mpnet", false),
    modernbert: assert_embeds("modernbert", true),
    nomic: assert_embeds("nomic", true),
    qwen3: assert_embeds("qwen3", true),
    gemma: assert_embeds("gemma", true),
    gemma_2: assert_embeds("gemma2", false),
    bert_reranker: assert_reranks("bert-reranker", false),
    xlm_roberta_reranker: assert_reranks("xlm-roberta-reranker", true),
    modernbert_reranker: assert_reranks("modernbert-reranker", true),
    qwen3_reranker: assert_reranks("qwen3-reranker", true),
}

fn embedder(folder: impl AsRef<Path>) -> Embedder {
    builder(folder).load_embedder().unwrap()
}

#[test]
fn texts_of_many_threads_each_get_their_own_vector() {
    let (embedder, (texts, _)) = (embedder(data("encoders/bert")), texts());
    std::thread::scope(|scope| {
        for thread in 0..6 {
            let (embedder, texts) = (&embedder, &texts);
            scope.spawn(move || {
                let many = Vec::from_iter(texts.iter().cycle().take(texts.len() * (1 + 3 * thread)));
                for vectors in embedder.embed(&many).unwrap().chunks(texts.len()) {
                    assert_as_expected(vectors.to_vec(), "bert", "plain");
                }
            });
        }
    });
}

#[test]
fn fewer_dimensions_are_the_first_ones_with_a_length_of_one_again() {
    let embedder = embedder(data("encoders/bert"));
    let with = |count| embedder.embed_with(&["fox"], &EncodeOptions::default().dimensions(count));
    let (whole, short) = (with(32).unwrap().remove(0), with(8).unwrap().remove(0));
    let scale = length(whole[..8].iter().map(|&it| it.into())) as f32;
    assert!(short.len() == 8 && short.iter().zip(&whole).all(|(short, whole)| (short * scale - whole).abs() < 1e-6));
    assert!(with(33).unwrap_err().to_string().contains("32"));
}

#[test]
fn files_in_the_older_spelling_mean_the_same() {
    let copy = copy_of(data("encoders/xlm-roberta"));
    let flags =
        json!({"word_embedding_dimension": 32, "pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false});
    std::fs::write(copy.path().join("1_Pooling/config.json"), format!("\u{feff}{flags:#}").replace('\n', "\r\n"))
        .unwrap();
    std::fs::remove_dir_all(copy.path().join("2_Normalize")).unwrap();
    set_key(copy.path().join("sentence_bert_config.json"), "max_seq_length", 370.into());
    let embedder = embedder(copy.path());
    assert_eq!(embedder.context_size(), 370);
    assert_as_expected(embedder.embed(&texts().0).unwrap(), "xlm-roberta", "plain");
}

#[test]
fn a_text_past_the_limit_and_a_model_for_another_task_are_refused_in_words() {
    let fits = "fox ".repeat(378);
    let embedder = embedder(data("encoders/bert"));
    embedder.embed(&[&fits]).unwrap();
    for (refusal, words) in [
        (embedder.embed(&["fox", &format!("{fits} fox")]).err(), ["381 tokens", "380"]),
        (builder(STORY).load_embedder().err(), ["generates text", "embeds texts"]),
        (builder(data("encoders/bert")).load().err(), ["embeds texts", "generates text"]),
        (builder(data("encoders/bert")).load_reranker().err(), ["embeds texts", "reranks documents"]),
    ] {
        let refusal = refusal.unwrap().to_string();
        assert!(words.iter().all(|word| refusal.contains(word)), "{refusal}");
    }
}
