//! The commands, flags and names that people bring from other engines.

use std::fs;

use crate::commands::{command, ternion};
use crate::support::{FOX, STORY, copy_into};

#[test]
fn run_answers_its_words_after_any_piped_input() {
    let options = ["-n", "4", "--json", "-c", "128", "-t", "1"];
    for (words, piped, prompt) in [
        (&[FOX][..], "", FOX),
        (&["A", "fox?"], "", "A fox?"),
        (&[], "A fox?\r\n", "A fox?\n"),
        (&["Go on."], "\u{feff}A fox\nran.\n", "A fox\nran.\n\nGo on."),
        (&["-p", "-fa"], "", "-fa"),
        (&["--", "-ngl"], "", "-ngl"),
    ] {
        let ran = ternion(&[&["run", STORY], &options[..], words].concat(), piped.as_bytes());
        let generated = ternion(&[&["generate", "-m", STORY, "-p", prompt], &options[..]].concat(), b"");
        assert_eq!((ran.status, ran.stdout), (0, generated.stdout), "{}", ran.stderr);
    }
    assert_eq!(ternion(&["run", "-m", STORY, FOX, "-n", "3", "--max-model-len", "1K"], b"").stdout, "Once upon a\n");
    let ran = ternion(&["run", STORY, "--json"], b"");
    assert!(ran.status == 2 && ran.stderr.contains("the prompt is empty"), "{}", ran.stderr);
}

#[test]
fn another_engines_flag_gets_one_line_that_says_what_to_do() {
    for (words, advice) in [
        (&["run", STORY, "-ngl", "10"][..], "has no -ngl; leave it out"),
        (&["-v", "serve", "-hf", "a/b"], "owner/name:Q4_K_M"),
        (&["serve", STORY, "--gpu_memory_utilization=0.9"], "--max-memory"),
        (&["chat", "-m", STORY, "-ctk", "q8_0"], "--kv-cache"),
        (&["serve", STORY, "--api-key", "one", "two"], "takes one key"),
        (&["show", STORY], "ternion plan"),
    ] {
        let ran = ternion(words, b"");
        assert!(ran.status == 2 && ran.stderr.lines().count() == 1 && ran.stderr.contains(advice), "{}", ran.stderr);
    }
}

#[test]
fn a_cached_model_runs_by_its_address_and_is_suggested_for_a_near_name() {
    let cache = tempfile::tempdir().unwrap();
    let (model, commit) = (cache.path().join("models--Me--Story-BitNet"), "a".repeat(40));
    copy_into(STORY.as_ref(), &model.join("snapshots").join(&commit));
    fs::create_dir(model.join("refs")).and_then(|()| fs::write(model.join("refs/main"), commit)).unwrap();
    let run = |words: &[&str]| {
        let output = command(words).env("HF_HUB_CACHE", cache.path()).output().unwrap();
        String::from_utf8(if output.status.success() { output.stdout } else { output.stderr }).unwrap()
    };
    for address in ["hf.co/Me/Story-BitNet", "https://huggingface.co/Me/Story-BitNet/tree/main"] {
        assert_eq!(run(&["run", address, FOX, "-n", "3"]), "Once upon a\n");
    }
    for words in
        [&["run", "story-bitnet", FOX][..], &["chat", "Me/Story-BitNte"], &["rm", "story"], &["rm", "Me/Story"]]
    {
        assert!(run(words).ends_with("did you mean `Me/Story-BitNet`?\n"), "{}", run(words));
    }
    assert!(!run(&["run", "llama3.2", FOX]).contains("did you mean"));
}
