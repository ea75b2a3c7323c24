//! What to do in place of the flags and commands of llama.cpp, Ollama and vLLM.

use clap::{Arg, Command};

const BY_DEFAULT: &str = "leave it out: Ternion does that by default";

/// Each entry's spellings, and the advice.
const FLAGS: &[(&str, &str)] = &[
    (
        "-ngl --gpu-layers --n-gpu-layers -ngld --cpu-offload-gb",
        "leave it out: the GPU takes as many layers as fit; --max-memory limits that, and --device cpu uses no GPU",
    ),
    ("-cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor", "--cpu-experts N|all keeps experts on the CPU"),
    (
        "-ts --tensor-split -sm --split-mode -tp --tensor-parallel-size -pp --pipeline-parallel-size",
        "--device cuda:0,cuda:1 spreads the layers over GPUs, and --max-memory A,B sets their shares",
    ),
    ("-mg --main-gpu -dev", "choose a GPU with --device, as in --device cuda:1"),
    ("--gpu-memory-utilization", "give the budget as a size, as in --max-memory 20GB"),
    ("-ctk --cache-type-k -ctv --cache-type-v --kv-cache-dtype", "use --kv-cache f16 or --kv-cache 8bit"),
    ("-np --parallel --max-num-seqs", "--max-batch sets how many requests `serve` and `batch` run together"),
    ("-b --batch-size -ub --ubatch-size --max-num-batched-tokens", "leave it out: steps are sized for the device"),
    ("-tb --threads-batch", "-t sets the threads for both prefill and decode"),
    ("-fa --flash-attn --jinja -cb --cont-batching --enable-prefix-caching --enable-chunked-prefill", BY_DEFAULT),
    (
        "--enable-auto-tool-choice --tool-call-parser --reasoning-parser --reasoning-format",
        "leave it out: tool calls and thinking are read in the model's own form",
    ),
    ("--mlock --no-mmap --mmap", "leave it out: weights are always read into memory"),
    ("--numa", "leave it out: on Linux, weights lie on the node that reads them"),
    ("--trust-remote-code", "leave it out: Ternion runs no code from a checkpoint"),
    ("--dtype --enforce-eager", "leave it out: the checkpoint and the device decide that"),
    ("--quantization", "a quantized checkpoint needs no flag, and --quantize 4bit|6bit|8bit takes a float one"),
    ("-hf -hfr --hf-repo -hff --hf-file -mu --model-url", "give the hub name as the model, as in owner/name:Q4_K_M"),
    ("--revision", "add it to the model's name, as in owner/name@REVISION"),
    ("--download-dir", "HF_HUB_CACHE says where models are kept"),
    ("-md --model-draft -hfd --speculative-config", "use --draft-model MODEL or --prompt-lookup"),
    ("--draft --draft-max", "use --draft-tokens N"),
    ("--lora --lora-modules --enable-lora", "use --adapter PATH, or on `serve` --adapter NAME=PATH"),
    ("-mm", "use --mmproj FILE"),
    ("--embedding --embeddings --reranking --task --runner", "leave it out: `serve` knows an embedder or a reranker"),
    ("--metrics", "leave it out: /metrics is always served"),
    ("-cnv --conversation -i --interactive", "`ternion chat MODEL` holds a conversation"),
    ("-no-cnv --no-conversation", "`ternion run MODEL PROMPT` answers once, and with --raw uses no chat template"),
    ("-sys --system-prompt", "`run` and `chat` take --system TEXT, and a server's clients send their own"),
    ("--n-predict --predict", "use -n N"),
    ("-a", "use --alias NAME on `serve`"),
    ("-nkvo --no-kv-offload", "leave it out: a layer's cache lies on that layer's device"),
    ("--no-webui", "leave it out: the chat page is always served, and needs the API key as any client does"),
    ("-s", "use --seed N"),
    ("--chat-template-file", "use --chat-template FILE"),
    ("--keepalive", "use --keep-alive TIME on `serve`"),
    ("--format", "on `run`, --json-schema FILE holds an answer to JSON"),
    ("--think --hidethinking", "a reasoning model thinks by default, and on `run` --no-think switches that off"),
];
const COMMANDS: &[(&str, &str)] = &[
    ("ps", "a running `ternion serve` lists its loaded models at /api/ps"),
    ("show", "`ternion plan -m MODEL` says what a model needs"),
    ("stop", "`ternion serve` unloads a model once it has been idle for --keep-alive"),
    ("create cp", "a folder or a GGUF file runs as it is, and `ternion serve NAME=MODEL` gives it a name"),
];

/// The refusal of the first of `words` that is another engine's. They follow the program's name.
///
/// This comes before the parser, which would read `-ngl` as `-n gl`, and `-hf` as a call for help.
pub fn refusal(program: &Command, words: &[String]) -> Option<String> {
    let (name, words) = words[words.iter().position(|word| !word.starts_with('-'))?..].split_first()?;
    let Some(command) = program.find_subcommand(name) else {
        return advice(COMMANDS, name).map(|advice| format!("Ternion has no command `{name}`; {advice}"));
    };
    let has_model = words.first().is_some_and(|word| !word.starts_with('-'))
        || words.iter().any(|word| word == "-m" || word == "--model");
    let mut words = words.iter().take_while(|&word| word != "--").peekable();
    while let Some(word) = words.next() {
        let flag = word.split('=').next()?.replace('_', "-");
        match command.get_arguments().find(|option| is_spelled(option, &flag)) {
            Some(option) if option.is_allow_hyphen_values_set() && !word.contains('=') => _ = words.next(),
            Some(_) => {}
            None => {
                if let Some(advice) = advice(FLAGS, &flag) {
                    return Some(format!("`ternion {name}` has no {flag}; {advice}"));
                }
            }
        }
        // vLLM takes several keys. A second would be taken for a model, and so be logged and sent to the hub.
        if flag == "--api-key" && has_model && words.peek().is_some_and(|next| !next.starts_with('-')) {
            return Some("--api-key takes one key, and any model goes before it".into());
        }
    }
    None
}

fn advice(table: &[(&str, &'static str)], word: &str) -> Option<&'static str> {
    table.iter().find(|(spellings, _)| spellings.split(' ').any(|it| it == word)).map(|&(_, advice)| advice)
}

fn is_spelled(option: &Arg, flag: &str) -> bool {
    option.get_long().is_some_and(|long| flag.strip_prefix("--") == Some(long))
        || option.get_short().is_some_and(|short| flag == format!("-{short}"))
}

#[test]
fn advice_names_only_options_that_exist_and_hides_none() {
    let program = <super::Cli as clap::CommandFactory>::command();
    let exists = |flag: &str| program.get_subcommands().flat_map(Command::get_arguments).any(|it| is_spelled(it, flag));
    for (_, advice) in [FLAGS, COMMANDS].concat() {
        let mut flags = advice.split([' ', ',', '`']).filter(|word| word.starts_with('-'));
        assert!(flags.all(exists), "{advice}");
    }
    for (spellings, _) in FLAGS {
        assert!(!spellings.split(' ').any(exists), "{spellings}");
    }
}
