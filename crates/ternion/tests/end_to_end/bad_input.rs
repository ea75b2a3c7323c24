//! Bad input gets an error that names its cause, and the right exit status.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::commands::ternion;
use crate::support::{FOX, STORY, copy_of, data, set_key};

fn assert_refused(args: &[&str], stdin: &[u8], status: i32, cause: &str) {
    let ran = ternion(args, stdin);
    assert_eq!((ran.status, ran.stdout.as_str()), (status, ""), "{args:?}: {}", ran.stderr);
    assert!(ran.stderr.starts_with("error: ") && ran.stderr.contains(cause), "{args:?}: {}", ran.stderr);
}

#[test]
fn a_damaged_checkpoint_is_refused_by_file_tensor_or_key() {
    const SHARD: &str = "model-00002-of-00002.safetensors";
    let refused = |cause: &str, damage: &dyn Fn(&Path)| {
        let copy = copy_of(data("llama-ternary"));
        damage(copy.path());
        assert_refused(&["generate", "-m", copy.path().to_str().unwrap(), "--raw", "-p", "the"], b"", 1, cause);
    };
    for file in ["config.json", "tokenizer.json", SHARD] {
        refused(file, &|folder| fs::remove_file(folder.join(file)).unwrap());
        refused(file, &|folder| {
            let bytes = fs::read(folder.join(file)).unwrap();
            fs::write(folder.join(file), &bytes[..bytes.len() - 9]).unwrap();
        });
        let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n";
        refused("LFS", &|folder| fs::write(folder.join(file), pointer).unwrap());
    }
    let keys = [
        ("num_hidden_layers", json!(3), "model.layers.2.input_layernorm.weight"),
        ("intermediate_size", json!(80), "model.layers.0.mlp.gate_proj.weight"),
        ("model_type", json!("bloom"), "bloom"),
        ("rope_scaling", json!({"rope_type": "dynamic", "factor": 4.0}), "dynamic"),
        ("hidden_size", json!(1u64 << 40), "hidden_size"),
        ("num_attention_heads", json!(0), "num_attention_heads"),
    ];
    for (key, value, cause) in keys {
        refused(cause, &|folder| set_key(folder.join("config.json"), key, value.clone()));
    }
}

#[test]
fn a_packing_that_contradicts_the_shapes_is_refused_by_tensor() {
    const ROUTER: &str = "model.layers.1.mlp.gate";
    const UP: &str = "model.layers.1.mlp.switch_mlp.up_proj";
    for (block, cause) in [
        // The routers have 8 bits, which is no excuse for the rest.
        (json!({"bits": 8, "group_size": 64}), "`model.embed_tokens.weight` has shape [40, 8]"),
        (json!({"bits": 4, "group_size": 32}), "`model.embed_tokens.scales` has shape [40, 1]"),
        (json!({"bits": 8, "group_size": 32}), "with `bits` at 8"),
        (json!({"bits": 4, "group_size": 128}), "`model.embed_tokens.scales` is for 64 columns"),
        (json!({"bits": 4, "group_size": 64, ROUTER: true}), "`model.layers.1.mlp.gate.weight` has shape [4, 16]"),
        (json!({"bits": 4, "group_size": 64, ROUTER: false}), "`model.layers.1.mlp.gate.weight` is quantized"),
        (json!({"bits": 4, "group_size": 64, UP: {"bits": 3}}), "up_proj.weight` has shape [4, 64, 8]"),
        (json!({"bits": 4, "group_size": 64, UP: {"mode": "nvfp4"}}), "must be U8, since `mode` is `nvfp4`"),
        (json!({"bits": 7, "group_size": 64}), "`quantization.bits` must be one of"),
    ] {
        let copy = copy_of(data("mlx-qwen3-moe"));
        set_key(copy.path().join("config.json"), "quantization", block);
        assert_refused(&["plan", "-m", copy.path().to_str().unwrap()], b"", 1, cause);
    }
}

#[test]
fn a_shape_that_contradicts_the_weights_is_refused_by_tensor() {
    for (name, key, value, cause) in [
        ("mixtral", "num_local_experts", 6, "block_sparse_moe.gate.weight"),
        ("mixtral", "intermediate_size", 64, "block_sparse_moe.experts.0.w1.weight"),
        ("granitemoe", "intermediate_size", 16, "block_sparse_moe.input_linear.weight"),
        ("qwen3.5-moe", "moe_intermediate_size", 16, "mlp.experts.gate_up_proj"),
        ("qwen3-next", "linear_num_key_heads", 4, "linear_attn.in_proj_qkvz.weight"),
        ("mamba2", "conv_kernel", 4, "backbone.layers.0.mixer.conv1d.weight"),
        ("mamba2", "num_hidden_layers", 3, "`backbone.layers.2.norm.weight` is missing"),
        ("mlx-mixtral", "intermediate_size", 96, "switch_mlp.gate_proj.weight"),
        ("mlx-maple", "moe_intermediate_size", 32, "switch_mlp.gate_proj.weight"),
    ] {
        let copy = copy_of(data(name));
        set_key(copy.path().join("config.json"), key, json!(value));
        assert_refused(&["plan", "-m", copy.path().to_str().unwrap()], b"", 1, cause);
    }
}

#[test]
fn a_variant_of_maple_that_its_makers_programs_disagree_on_is_refused() {
    for (key, value) in
        [("use_qk_norm", json!(false)), ("first_k_dense_replace", json!(1)), ("hidden_act", json!("gelu"))]
    {
        let copy = copy_of(data("maple"));
        set_key(copy.path().join("config.json"), key, value);
        assert_refused(&["plan", "-m", copy.path().to_str().unwrap()], b"", 1, key);
    }
}

#[test]
fn what_cannot_be_done_fails_with_the_cause_or_the_remedy() {
    let generate = |flags: &[&str], stdin: &[u8], cause| {
        assert_refused(&[&["generate", "-m", STORY, "-p", "-"], flags].concat(), stdin, 1, cause);
    };
    generate(&["--ctx-size", "16"], FOX.as_bytes(), "the prompt is too long: 16 tokens > 15 maximum");
    generate(&[], &b"fox ".repeat(1 << 20), "maximum context length is 4096 tokens");
    generate(&["--ctx-size", "5000"], b"Hi", "outside this model's 2 to 4096");
    generate(&["--logit-bias", "4096=1"], b"Hi", "token 4096, and the model's last is 4095");
    generate(
        &["--max-memory", "1MB"],
        b"Hi",
        "the memory limit allows 1 MB; use a smaller model, quantize it if it has floats, or give it more memory (see --quantize and --max-memory)",
    );
    generate(&["--device", "metal:99"], b"Hi", "metal");
    generate(&["--device", "cuda:99"], b"Hi", "cuda");
    generate(&[], b"caf\xe9", "not UTF-8");
    generate(&[], b"H\0i\0", "not UTF-8");
    assert_refused(&["generate", "-m", "models/story-bitnt", "-p", "Hi"], b"", 1, "models/story-bitnt");
    assert_refused(&["score", "-m", STORY, "-f", "absent.txt"], b"", 1, "absent.txt");
    assert_refused(&["score", "-m", STORY, "-f", "-"], b"", 1, "at least two tokens");
    assert_refused(&["bench", "--random", "llama-8b", "--max-memory", "2GB"], b"", 1, "the model needs");
    assert_refused(&["plan", "--random", "qwen3-30b-a3b", "--weights", "ternary"], b"", 1, "experts cannot be ternary");
}

#[test]
fn wrong_usage_exits_with_two() {
    let flags = [
        ("--temp", "-1", "temperature"),
        ("--temp", "nan", "temperature"),
        ("--top-p", "1.5", "top-p"),
        ("--min-p", "-0.1", "min-p"),
        ("--repetition-penalty", "0", "repetition penalty"),
        ("--frequency-penalty", "-2.5", "frequency penalty"),
        ("--presence-penalty", "nan", "presence penalty"),
        ("--logit-bias", "7=nan", "bias of token 7"),
        ("--logit-bias", "7=inf", "bias of token 7"),
        ("--logit-bias", "7=1,8=-inf, 7 = 2", "token 7 twice"),
        ("--logit-bias", "fox=1", "a token id and a number"),
        ("-n", "0", "--max-tokens"),
        ("--threads", "0", "--threads"),
        ("--threads", "0", "leave it out for a thread on each core"),
        ("--threads", "-1", "leave it out for a thread on each core"),
        ("--device", "tpu", "not a device"),
        ("--no-fuse", "bitlinear,typo", "`typo` is not a fused op"),
        ("--quantize", "3bit", "4bit, 6bit, 8bit"),
        ("--max-memory", "lots", "8GB"),
        ("--max-memory", "8", "8GB"),
    ];
    for (flag, value, cause) in flags {
        assert_refused(&["generate", "-m", STORY, "-p", "Hi", flag, value], b"", 2, cause);
    }
    assert_refused(&["bench", "-m", STORY, "--top-p", "-1"], b"", 2, "top-p");
    assert_refused(&["verify", "--op", "typo"], b"", 2, "bitlinear_matmul");
    assert_refused(&["bench", "--random", "typo"], b"", 2, "bitnet-2b");
}

/// What a terminal gets from the command, on both of its streams.
#[cfg(unix)]
fn on_terminal(args: &[&str]) -> String {
    use std::io::Read;
    use std::os::fd::FromRawFd;
    use std::ptr::null_mut;

    let mut screen = 0;
    let mut device = 0;
    // SAFETY: the first two pointers are to live integers, and the others may be null.
    assert_eq!(unsafe { libc::openpty(&raw mut screen, &raw mut device, null_mut(), null_mut(), null_mut()) }, 0);
    // SAFETY: `openpty` has just opened both, and nothing else owns them.
    let opened = [screen, device].map(|descriptor| unsafe { fs::File::from_raw_fd(descriptor) });
    // These copies are closed on `exec`, so that the children of other tests do not hold the terminal open.
    let [mut screen, device] = opened.map(|file| file.try_clone().unwrap());
    let mut child = crate::commands::command(args).stdout(device.try_clone().unwrap()).stderr(device).spawn().unwrap();
    drop(child.stdin.take());
    let mut bytes = Vec::new();
    // Linux gives an error once the other end is closed.
    let _ = screen.read_to_end(&mut bytes);
    child.wait().unwrap();
    String::from_utf8(bytes).unwrap().replace("\r\n", "\n")
}

#[test]
#[cfg(unix)]
fn escape_sequences_reach_a_pipe_but_never_a_terminal() {
    const TITLE: &str = "\x1b]0;title\x07\u{9b}2J\rover";
    let configured = copy_of(STORY);
    let templated = copy_of(STORY);
    let warned = copy_of(STORY);
    let talking = copy_of(STORY);
    set_key(configured.path().join("config.json"), "model_type", json!(TITLE));
    fs::write(templated.path().join("chat_template.jinja"), format!("{{{{ raise_exception('{TITLE}') }}}}")).unwrap();
    // The warning about a stray adapter's config names the folder.
    fs::write(warned.path().join("adapter_config.json"), "{}").unwrap();
    let parent = tempfile::tempdir().unwrap();
    let named = parent.path().join(TITLE);
    std::os::unix::fs::symlink(warned.path(), &named).unwrap();
    // This one decodes each space as the sequence.
    let tokenizer = talking.path().join("tokenizer.json");
    let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": TITLE});
    let decoders = json!([crate::support::json(&tokenizer)["decoder"], replace]);
    set_key(tokenizer, "decoder", json!({"type": "Sequence", "decoders": decoders}));

    let [configured, templated, named, talking] =
        [configured.path(), templated.path(), &named, talking.path()].map(|path| path.to_str().unwrap());
    let generate = |model| vec!["generate", "-m", model, "-p", FOX, "-n", "4"];
    let with = |more: &[&'static str]| [&generate(talking), more].concat();
    let score = vec!["score", "-m", STORY, "-f", TITLE];
    for args in [generate(configured), generate(templated), generate(named), with(&[]), with(&["--json"]), score] {
        let shown = on_terminal(&args);
        assert!(shown.contains("]0;title") && !shown.contains(|c: char| c.is_control() && c != '\n'), "{shown:?}");
    }
    let shown = on_terminal(&with(&["--threads", TITLE]));
    assert!(shown.contains("--threads") && !shown.contains(|c: char| c.is_control() && c != '\n'), "{shown:?}");
    assert!(ternion(&generate(talking), b"").stdout.contains(TITLE));
    assert!(ternion(&generate(configured), b"").stderr.contains(TITLE));
}
