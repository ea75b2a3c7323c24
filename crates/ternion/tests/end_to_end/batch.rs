//! `ternion batch`

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::commands::{Ran, command, ternion};
use crate::support::{FOX, STORY, copy_of, data, eventually, set_key};

struct Files {
    input: String,
    output: String,
    _folder: TempDir,
}

impl Files {
    fn new(input: impl AsRef<[u8]>) -> Self {
        let folder = tempfile::Builder::new().prefix("lot d'essai é").tempdir().unwrap();
        let path = |name| folder.path().join(name).to_str().unwrap().to_owned();
        fs::write(path("in.jsonl"), input).unwrap();
        Self { input: path("in.jsonl"), output: path("out.jsonl"), _folder: folder }
    }

    fn args(&self) -> [&str; 10] {
        ["batch", &self.input, "-o", &self.output, "-m", STORY, "-n", "4", "--max-batch", "4"]
    }

    fn run(&self) -> Ran {
        ternion(&self.args(), b"")
    }

    /// By line.
    fn results(&self) -> Vec<Value> {
        let mut results: Vec<Value> =
            fs::read_to_string(&self.output).unwrap().lines().map(|it| it.parse().unwrap()).collect();
        results.sort_by_key(|result| result["line"].as_u64());
        results
    }
}

/// Each asks for a run of its own token.
fn numbered(count: u64) -> String {
    let bias = |id: u64| json!({(500 + id).to_string(): 100});
    let line = |id: u64| json!({"id": id, "prompt": "a", "max_tokens": 1 + id % 7, "logit_bias": bias(id)});
    (0..count).map(|id| format!("{}\n", line(id))).collect()
}

#[test]
fn each_line_gets_a_result_or_an_error_of_its_own() {
    let messages = json!([{"role": "user", "content": FOX}]);
    let lines = [
        json!({"id": "a", "messages": messages, "stream": true}).to_string(),
        json!({"custom_id": "b", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Once upon"}})
            .to_string(),
        String::new(),
        json!({"prompt": "Once upon", "messages": null}).to_string(),
        "{not json".into(),
        json!({"id": "a", "prompt": "again"}).to_string(),
        json!({"id": 7, "messages": messages, "top_p": 3}).to_string(),
        json!({"custom_id": "c", "url": "/v1/embeddings", "body": {}}).to_string(),
        json!({"prompt": "x".repeat(9 << 20)}).to_string(),
        "[]".into(),
    ];
    let files = Files::new(lines.join("\n"));
    let ran = files.run();
    assert!(ran.status == 0 && ran.stdout.is_empty() && ran.stderr.contains("6 failed"), "{}", ran.stderr);
    let results = files.results();
    let each = |pointer| results.iter().map(|it| it.pointer(pointer).cloned().unwrap_or_default()).collect::<Value>();
    assert_eq!(each("/custom_id"), json!(["a", "b", "line-4", "line-5", "a", 7, "c", "line-9", "line-10"]));
    assert_eq!(each("/error/param"), json!([null, null, null, null, "id", "top_p", "url", null, "messages"]));
    assert_eq!(each("/response/status_code"), json!([200, 200, 200, null, null, null, null, null, null]));
    assert_eq!(results[0]["response"]["body"]["choices"][0]["message"]["content"], "Once upon a time");
    assert!(results[7]["error"]["message"].as_str().unwrap().contains("8 MiB"));

    // Nothing is done twice, also after the file was saved on Windows.
    fs::write(&files.input, format!("\u{feff}{}\r\n", lines.join("\r\n"))).unwrap();
    assert!(files.run().stderr.contains("0 done now, 9 there already"));
    assert_eq!(files.results(), results);
}

#[test]
fn lines_are_read_as_the_server_reads_bodies_and_long_ids_keep_their_digits() {
    let ids = ["12345678901234567890123", "12345678901234567890124"];
    let lines = ids.map(|id| format!("{{\"id\": {id}, \"prompt\": \"a\"}}\n"));
    let files = Files::new(&lines[0]);
    files.run();
    fs::write(&files.input, lines.concat() + r#"{"prompt": "cut \ud83d"}"#).unwrap();
    let ran = files.run();
    assert!(ran.stderr.contains("2 done now") && !ran.stderr.contains("failed"), "{}", ran.stderr);
    let written = fs::read_to_string(&files.output).unwrap();
    assert!(ids.iter().all(|id| written.contains(&format!(r#"{{"id":{id},"custom_id":{id},"#))), "{written}");
    assert!(files.run().stderr.contains("3 there already"));
}

#[test]
fn a_batch_that_cannot_start_leaves_no_file_and_a_slash_names_the_same_model() {
    let files = Files::new(numbered(2));
    let run = |more: &[&str]| ternion(&[&files.args()[..4], more].concat(), b"");
    for (more, cause) in [(&["-m", "absent"][..], "absent"), (&["-m", STORY, "--logit-bias", "9999=1"], "token 9999")] {
        let ran = run(more);
        assert!(ran.status == 1 && ran.stderr.contains(cause) && !fs::exists(&files.output).unwrap(), "{}", ran.stderr);
    }
    files.run();
    assert!(run(&["-m", &format!("{STORY}/"), "-n", "4"]).stderr.contains("2 there already"));
}

#[test]
fn a_killed_batch_goes_on_with_nothing_lost_or_repeated() {
    let files = Files::new(numbered(300));
    let mut child = command(&files.args()).spawn().unwrap();
    // On Windows its lock also keeps readers out.
    eventually("some results", || fs::metadata(&files.output).is_ok_and(|file| file.len() > 5000));
    child.kill().unwrap();
    child.wait().unwrap();
    let written = fs::read_to_string(&files.output).unwrap();
    // As if it had died in the middle of a line.
    fs::write(&files.output, &written[..written.len() - 30]).unwrap();
    let kept = &written[..written[..written.len() - 30].rfind('\n').unwrap()];

    assert_eq!(files.run().status, 0);
    assert!(fs::read_to_string(&files.output).unwrap().starts_with(kept));
    let results = files.results();
    assert_eq!(results.len(), 300);
    for (id, result) in results.iter().enumerate() {
        assert!(result["id"] == id && result["response"]["body"]["usage"]["completion_tokens"] == 1 + id % 7);
    }
}

#[test]
#[cfg(unix)]
fn a_file_that_is_changed_during_the_run_fails_it_and_the_next_run_does_the_rest() {
    fn replace(path: &str) {
        fs::copy(path, format!("{path}.new")).and_then(|_| fs::rename(format!("{path}.new"), path)).unwrap();
    }
    fn answered_lines(files: &Files) -> String {
        let input = fs::read_to_string(&files.input).unwrap();
        input.lines().take(150).map(|line| format!("{line}\n")).collect()
    }
    type Change = fn(&Files);
    let changes: [(Change, &str, usize); 5] = [
        (|files| replace(&files.output), "out.jsonl was replaced", 300),
        (|files| fs::remove_file(&files.output).unwrap(), "out.jsonl was removed", 300),
        (|files| fs::write(&files.output, "").unwrap(), "out.jsonl was edited", 300),
        (|files| fs::write(&files.input, answered_lines(files)).unwrap(), "in.jsonl was changed", 150),
        (|files| fs::write(&files.input, padded(301)).unwrap(), "in.jsonl was changed", 301),
    ];
    // Long lines keep the reader from having the whole input in its buffer.
    fn padded(count: u64) -> String {
        numbered(count).replace('\n', &format!("{:200}\n", ""))
    }
    for (change, cause, count) in changes {
        let files = Files::new(padded(300));
        let child = command(&files.args()).spawn().unwrap();
        // SAFETY: this only sends a signal, to a child that has not been waited for.
        let signal = |signal| assert_eq!(unsafe { libc::kill(child.id() as libc::pid_t, signal) }, 0);
        eventually("a result", || fs::metadata(&files.output).is_ok_and(|file| file.len() > 0));
        signal(libc::SIGSTOP);
        change(&files);
        signal(libc::SIGCONT);
        let ran = child.wait_with_output().unwrap();
        let stderr = String::from_utf8(ran.stderr).unwrap();
        assert!(ran.status.code() == Some(1) && stderr.contains(cause) && !stderr.contains("done now"), "{stderr}");
        assert_eq!((files.run().status, files.results().len()), (0, count), "{cause}");
    }
}

#[test]
fn what_a_power_cut_leaves_is_resumed() {
    let files = Files::new(numbered(4));
    files.run();
    let whole = fs::read(&files.output).unwrap();
    let ends = Vec::from_iter((1..=whole.len()).filter(|&end| whole[end - 1] == b'\n'));
    let all = whole.len();
    for (zeroed, kept) in [
        (ends[1]..all, 2),
        (ends[1] - 1..all, 2),
        (ends[1] + 3..all, 2),
        (ends[1] + 90..all, 2),
        (0..all, 0),
        (ends[0] + 90..ends[1] + 90, 2),
        (ends[2] + 90..all - 9, 3),
    ] {
        let mut bytes = whole.clone();
        bytes[zeroed.clone()].fill(0);
        fs::write(&files.output, bytes).unwrap();
        let ran = files.run();
        assert!(ran.status == 0 && ran.stderr.contains(&format!("{kept} there already")), "{zeroed:?}: {}", ran.stderr);
        assert_eq!(files.results().iter().map(|it| it["id"].clone()).collect::<Value>(), json!([0, 1, 2, 3]));
    }
}

#[test]
fn a_batch_in_which_every_line_failed_is_a_failure() {
    let files = Files::new("{\"prompt\": 5}\n{\"text\": \"a\"}\n");
    for ran in [files.run(), files.run()] {
        assert!(ran.status == 1 && ran.stderr.contains("error: all 2 failed"), "{}", ran.stderr);
    }
    assert_eq!((files.results().len(), Files::new("").run().status), (2, 0));
}

#[test]
fn lines_may_be_added_or_mended_but_an_answered_one_not_changed() {
    let files = Files::new(numbered(2) + "{\"id\": 2, \"prompt\": 5}\n");
    files.run();
    let unended = fs::read_to_string(&files.output).unwrap().trim_end().to_owned();
    fs::write(&files.output, unended).unwrap();
    fs::write(&files.input, numbered(4)).unwrap();
    assert!(files.run().stderr.contains("4 in all"));
    let results = files.results();
    assert_eq!(results.iter().map(|it| it["error"].is_null()).collect::<Vec<_>>(), [true, true, false, true, true]);

    fs::write(&files.input, numbered(4).replacen("\"a\"", "\"b\"", 1)).unwrap();
    let ran = files.run();
    assert!(ran.status == 1 && ran.stderr.contains("has a result for 0"), "{}", ran.stderr);
    assert_eq!(files.results(), results);
}

#[test]
fn errors_are_tried_again_on_request_and_another_model_is_refused() {
    let files = Files::new(numbered(1) + &json!({"prompt": vec![9; 40]}).to_string());
    let run = |more: &[&str]| ternion(&[&files.args()[..], more].concat(), b"").stderr;
    assert!([run(&["--ctx-size", "32"]), run(&[])].iter().all(|said| said.contains("1 failed")));
    assert!([run(&["--retry-errors"]), run(&[])].iter().all(|said| !said.contains("failed")));
    assert_eq!(files.results().iter().map(|it| it["error"].is_null()).collect::<Vec<_>>(), [true, false, true]);

    let ran = ternion(&[&files.args()[..4], &["-m", data("qwen3").to_str().unwrap()]].concat(), b"");
    assert!(ran.status == 1 && ran.stderr.contains(&format!("has results of {STORY}")), "{}", ran.stderr);
}

#[test]
fn a_batch_goes_on_only_with_what_decided_its_answers() {
    let files = Files::new(numbered(1));
    let model = copy_of(STORY);
    let template = model.path().join("own.jinja");
    fs::write(&template, "{{ messages }}").unwrap();
    let [name, template] = [model.path(), &template].map(|path| path.to_str().unwrap());
    let run = |more: &[&str]| ternion(&[&files.args()[..4], &["-m", name], more].concat(), b"");
    assert_eq!(run(&["--temp", "0.7"]).status, 0);
    // Stored results hold this hash of the model, so it must never change.
    assert_eq!(files.results()[0]["settings"], json!({"model": "7c6c3a921bdd9cf37ded8c90", "temp": "0.7"}));
    fs::write(&files.input, numbered(2)).unwrap();
    let refused = |more: &[&str], cause: &str| {
        let ran = run(more);
        assert!(ran.status == 1 && ran.stderr.contains(cause) && files.results().len() == 1, "{}", ran.stderr);
    };
    refused(&[], "made with --temp 0.7");
    refused(&["--temp", "0.8"], "made with --temp 0.7");
    for (option, value) in [
        ("--quantize", "8bit"),
        ("--adapter", &crate::adapters::adapter("qwen3")),
        ("--chat-template", template),
        ("--max-tokens", "3"),
        ("--top-k", "3"),
        ("--top-p", "0.5"),
        ("--min-p", "0.5"),
        ("--seed", "3"),
        ("--repetition-penalty", "2"),
        ("--frequency-penalty", "1"),
        ("--presence-penalty", "1"),
        ("--logit-bias", "7=1"),
    ] {
        refused(&["--temp", "0.7", option, value], &format!("made without {option}"));
    }
    for file in
        ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"]
    {
        let path = model.path().join(file);
        let mut bytes = fs::read(&path).unwrap();
        match file {
            "model.safetensors" => {
                *bytes.last_mut().unwrap() ^= 1;
                fs::write(&path, bytes).unwrap();
            }
            _ => set_key(path.clone(), "note", json!("changed")),
        }
        refused(&["--temp", "0.7"], "whose files differed");
        fs::copy(format!("{STORY}/{file}"), path).unwrap();
    }

    // The same model may be elsewhere, and saved on Windows.
    let moved = copy_of(STORY);
    let config = moved.path().join("config.json");
    fs::write(&config, format!("\u{feff}{}", fs::read_to_string(&config).unwrap().replace('\n', "\r\n"))).unwrap();
    let more = ["-m", moved.path().to_str().unwrap(), "--temperature", "0.70", "--max-batch", "2", "-n", "-1"];
    let ran = ternion(&[&files.args()[..4], &more].concat(), b"");
    assert!(ran.status == 0 && ran.stderr.contains("1 done now, 1 there already"), "{}", ran.stderr);
}

#[test]
fn an_output_of_the_first_release_goes_on_under_any_name_of_its_model() {
    let [input, earlier] =
        ["in", "out"].map(|name| fs::read_to_string(data(&format!("batch-0.1.0/{name}.jsonl"))).unwrap());
    let root = format!("{STORY}/../..");
    let elsewhere = copy_of(STORY);
    let other = data("qwen3");
    for (folder, model, is_same) in [
        (&*root, "models/story-bitnet", true),
        (&root, "./models/story-bitnet/", true),
        (&root, elsewhere.path().to_str().unwrap(), true),
        (STORY, ".", true),
        (&root, other.to_str().unwrap(), false),
        (STORY, other.to_str().unwrap(), false),
    ] {
        let files = Files::new(&input);
        fs::write(&files.output, &earlier).unwrap();
        let run = || command(&[&files.args()[..4], &["-m", model]].concat()).current_dir(folder).output().unwrap();
        let said = String::from_utf8(run().stderr).unwrap();
        let expected =
            if is_same { "4 in all, 1 done now, 3 there already" } else { "has results of models/story-bitnet" };
        assert!(said.contains(expected), "{model}: {said}");
        assert!(fs::read_to_string(&files.output).unwrap().starts_with(&earlier));
        assert_eq!(run().status.success(), is_same);
    }
    let files = Files::new(&input);
    fs::write(&files.output, earlier.replace("models/story-bitnet", ".")).unwrap();
    let ran = command(&[&files.args()[..4], &["-m", other.to_str().unwrap()]].concat()).output().unwrap();
    assert!(String::from_utf8(ran.stderr).unwrap().contains("has results of .;"));
}

#[test]
fn files_that_are_something_else_are_refused_and_left_alone() {
    let files = Files::new(numbered(1));
    for other in
        ["my notes", &numbered(1), numbered(1).trim_end(), "{\"name\": \"cut", "\0\0\0\x18ftyp\n\0", "notes\0\0"]
    {
        fs::write(&files.output, other).unwrap();
        let ran = files.run();
        assert!(ran.status == 1 && ran.stderr.contains("line 1 is not a result"), "{}", ran.stderr);
        assert_eq!(fs::read_to_string(&files.output).unwrap(), other);
    }
    for pretty in ["[\n  {\"prompt\": \"a\"}\n]", "\u{feff}{\r\n  \"prompt\": \"a\"\r\n}"] {
        assert!(Files::new(pretty).run().stderr.contains("not JSON Lines"));
    }
    let utf_16 = Files::new("\u{feff}{}".encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    assert!(utf_16.run().stderr.contains("save it as UTF-8") && !fs::exists(&utf_16.output).unwrap());
}
