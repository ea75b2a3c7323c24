//! `ternion chat`, through a pipe. `tests/clients` tries it in a terminal.

use crate::commands::ternion;
use crate::support::{FOX, STORY, data};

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
