//! `ternion chat`, through a pipe. `tests/clients` tries it in a terminal.

use std::fs;

use serde_json::json;

use crate::commands::ternion;
use crate::support::{FOX, STORY, data, json};

/// The cached tokens of each turn.
fn cached(stderr: &str) -> Vec<usize> {
    stderr.lines().filter_map(|line| line.strip_prefix('[')?.split_once(" cached")?.0.parse().ok()).collect()
}

#[test]
fn turns_reuse_the_cache_and_clear_starts_over() {
    let typed =
        format!("\u{feff}{FOX}\r\n\r\nTell me \\\nmore.\nAnd then?\n/nonsense\n/clear\n{FOX}\n/exit\nNever read.\n");
    let ran = ternion(&["chat", "-m", STORY, "-n", "30"], typed.as_bytes());
    let first = ternion(&["generate", "-m", STORY, "-n", "30", "-p", FOX], b"").stdout;
    assert!(ran.status == 0 && ran.stdout.starts_with(&first) && ran.stdout.ends_with(&first), "{}", ran.stdout);
    assert_eq!(cached(&ran.stderr), [0, 0, 32, 0], "{}", ran.stderr);
    assert!(ran.stderr.contains("/nonsense is not a command"));
}

#[test]
fn a_full_context_forgets_old_turns_and_a_message_past_it_is_an_error() {
    let typed = format!("{}{}\n{FOX}\n", format!("{FOX}\n").repeat(5), "fox ".repeat(200));
    let ran = ternion(&["chat", "-m", STORY, "-n", "20", "--ctx-size", "128"], typed.as_bytes());
    assert_eq!((ran.status, cached(&ran.stderr).len()), (1, 5), "{}", ran.stderr);
    assert!(ran.stderr.contains("turns are forgotten") && ran.stderr.contains("maximum context length is 128 tokens"));
}

#[test]
fn a_base_model_is_refused() {
    let ran = ternion(&["chat", "-m", data("qwen3").to_str().unwrap()], b"hello\n");
    assert!(ran.status == 1 && ran.stderr.contains("no chat template"), "{}", ran.stderr);
}

#[test]
fn settings_and_the_system_message_act_as_the_options_do() {
    let generate = |options: &[&str]| ternion(&[&["generate", "-m", STORY, "-p", FOX], options].concat(), b"").stdout;
    let typed = format!(
        "/set parameter num_predict 20\n/set temperature 1.5\n/set seed=3\n/system \"Cats only.\"\n{FOX}\n/set\n\
         /clear\n/system \"\"\n/set temp 0\n/set seed -1\n/set\n{FOX}\n"
    );
    let ran = ternion(&["chat", STORY, "--logit-bias", "500=3"], typed.as_bytes());
    let first =
        generate(&["-n", "20", "--temp", "1.5", "--seed", "3", "--system", "Cats only.", "--logit-bias", "500=3"]);
    assert_eq!(ran.stdout, first + &generate(&["-n", "20", "--logit-bias", "500=3"]), "{}", ran.stderr);
    assert!(ran.stderr.contains("[temperature 0, logit-bias 500=3, max-tokens 20]"), "{}", ran.stderr);

    for (line, cause) in [
        ("/set top-p 7", "top"),
        ("/set seed x", "`x`"),
        ("/tmp is full", "not a command"),
        ("/set colour red", "the settings are"),
    ] {
        let ran = ternion(&["chat", STORY], format!("{line}\n{FOX}\n").as_bytes());
        assert!(ran.status == 1 && ran.stdout.is_empty() && ran.stderr.contains(cause), "{line}: {}", ran.stderr);
    }
}

#[test]
fn a_path_or_a_line_after_a_space_is_no_command() {
    let ran = ternion(&["chat", STORY, "-n", "2"], b"/etc/hosts is what?\n// a comment\n /no_think\n/no_think\n");
    assert_eq!(cached(&ran.stderr).len(), 3, "{}", ran.stderr);
}

#[test]
fn a_saved_conversation_is_whole_goes_on_and_replaces_only_its_own_past() {
    let room = tempfile::tempdir().unwrap();
    let path = room.path().join("a chat.json");
    let file = path.display();
    let chat = |typed: &str| ternion(&["chat", STORY, "-n", "20", "-c", "128"], typed.as_bytes());

    let both = chat(&format!("/system Be brief.\n{FOX}\n/save {file}\nAnd then?\n")).stdout;
    let first = json(&path)["messages"][2]["content"].as_str().unwrap().to_owned();
    let edited = format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"));
    fs::write(&path, edited).unwrap();
    assert_eq!(format!("{first}\n{}", chat(&format!("/load {file}\nAnd then?\n")).stdout), both);

    let ran = chat(&format!("/load {file}\n{}/save {file}\n/clear\n/save {file}\n", "And then?\n".repeat(5)));
    assert!(ran.stderr.contains("forgotten") && ran.stderr.contains("holds something else"), "{}", ran.stderr);
    assert_eq!(json(&path)["messages"].as_array().unwrap().len(), 1 + 2 * 6);

    let user = json!({"role": "user", "content": "Hi"});
    fs::write(&path, json!([user, {"role": "assistant", "content": "Hello"}]).to_string()).unwrap();
    let other = room.path().join("other.json");
    chat(&format!("/system Be kind.\n/load {file}\n/save {}\n", other.display()));
    assert_eq!(json(other)["messages"][0], json!({"role": "system", "content": "Be kind."}));

    for (text, cause) in [
        ("notes".to_owned(), "is not JSON"),
        (json!({"messages": [{"role": "system", "content": "A persona."}]}).to_string(), "loaded 0 messages"),
        (json!({"messages": [user]}).to_string(), "has no answer"),
        (json!({"messages": [user, user]}).to_string(), "message 2: its `role` must be `assistant`"),
    ] {
        fs::write(&path, &text).unwrap();
        assert!(chat(&format!("/load {file}\n")).stderr.contains(cause), "{text}");
        assert_eq!((chat(&format!("/save {file}\n")).status, fs::read_to_string(&path).unwrap()), (1, text));
    }
}
