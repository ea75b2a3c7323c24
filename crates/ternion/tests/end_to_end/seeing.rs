//! Images through the library and the commands, from their files to transformers' prompts and answers.

use std::fs;
use std::path::{Path, PathBuf};

use base64::Engine;
use serde_json::{Value, json};
use ternion::{ErrorKind, Image, Message, Model, ModelBuilder, Request, SharedModel, ToolCall};

use crate::commands::ternion;
use crate::support::{STORY, builder, copy_of, data, device, ids, json, set_key};
use crate::towers::{FAMILIES, PICTURES, gguf};

/// In every fixture.
const CELL: u32 = 33;

fn folder(name: &str) -> PathBuf {
    data("towers").join(name)
}

fn pictures() -> [Image; 2] {
    PICTURES.map(|name| Image::open(folder(name)).unwrap())
}

fn small(model: impl AsRef<Path>) -> ModelBuilder {
    builder(model).context_size(512)
}

/// The fixture's message, and the reference's prompt and answer.
fn question(name: &str) -> (Message, [Vec<u32>; 2]) {
    let expected = json(folder(name).join("expected.json"));
    let [before, between, after] = [0, 1, 2].map(|index| expected["texts"][index].as_str().unwrap());
    let [wide, tall] = pictures();
    let message = Message::user(before).with_image(wide).with_text(between).with_image(tall).with_text(after);
    let answer = expected["answer"].as_array().unwrap().iter().map(|step| step[0][0].as_u64().unwrap() as u32);
    (message, [ids(&expected["prompt"]), answer.collect()])
}

fn answered(model: &mut Model, request: Request) -> [Vec<u32>; 2] {
    let mut generation = model.generate(&request.max_tokens(6).temperature(0.0)).unwrap();
    generation.by_ref().for_each(|piece| drop(piece.unwrap()));
    [generation.prompt_tokens().to_vec(), generation.tokens().to_vec()]
}

/// With them, how much of the prompt was cached.
fn served(model: &SharedModel, request: Request) -> ([Vec<u32>; 2], usize) {
    let mut reply = model.generate(&request.max_tokens(6).temperature(0.0)).unwrap();
    reply.blocking().for_each(|piece| drop(piece.unwrap()));
    ([reply.prompt_tokens().to_vec(), reply.tokens().to_vec()], reply.cached_tokens())
}

fn cells([prompt, _]: &[Vec<u32>; 2]) -> usize {
    prompt.iter().filter(|&&token| token == CELL).count()
}

fn refusal(model: ModelBuilder) -> String {
    let mut model = model.load().unwrap();
    assert_eq!(answered(&mut model, Request::chat("hello"))[1].len(), 6);
    let refusal = model.generate(&Request::chat("a").image(pictures()[0].clone())).err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
    refusal.to_string()
}

#[test]
fn each_family_gives_the_references_prompt_and_answer_from_safetensors_and_gguf() {
    for name in FAMILIES {
        let (message, expected) = question(name);
        for model in [folder(name), gguf(name)] {
            let got = answered(&mut small(&model).load().unwrap(), Request::conversation([message.clone()]));
            assert_eq!(got, expected, "{model:?}");
        }
    }
}

#[test]
fn a_converted_model_keeps_its_tower() {
    for name in FAMILIES {
        let (room, (message, [prompt, _])) = (tempfile::tempdir().unwrap(), question(name));
        let (source, target) = (folder(name), room.path().join("converted"));
        let ran = ternion(
            &["convert", "-m", source.to_str().unwrap(), "-o", target.to_str().unwrap(), "--quantize", "8bit"],
            b"",
        );
        assert!(ran.status == 0 && !ran.stderr.contains("tower"), "{name}: {}", ran.stderr);
        let [converted, at_load] = [small(&target), small(&source).quantize(ternion::Quantization::EightBit)]
            .map(|model| answered(&mut model.load().unwrap(), Request::conversation([message.clone()])));
        assert!(converted == at_load && converted[0] == prompt, "{name}");
    }
}

#[test]
fn many_callers_share_images_by_their_content_within_a_salt() {
    for name in ["smolvlm", "mistral3", "qwen3.5", "gemma4"] {
        let (model, (message, expected)) = (small(folder(name)).load_shared().unwrap(), question(name));
        let request = || Request::conversation([message.clone()]);
        std::thread::scope(|scope| {
            let callers = ["a", "b", "a"].map(|salt| {
                scope.spawn({
                    let (model, request) = (&model, request());
                    move || served(model, request.cache_salt(salt)).0
                })
            });
            callers.into_iter().for_each(|caller| assert_eq!(caller.join().unwrap(), expected, "{name}"));
        });
        assert_eq!(served(&model, request()), (expected.clone(), 0));
        let later = Request::conversation([question(name).0, Message::assistant("yes"), Message::user("and now")]);
        assert!(served(&model, later).1 >= 64, "{name}");

        // Penalties and guides see a prompt whose cells are no tokens.
        let ([_, answer], _) = served(&model, request().repetition_penalty(1.5).regex("[a-c]+"));
        assert!(answer.iter().all(|&token| token < 3), "{name}: {answer:?}");
    }
}

#[test]
fn a_placeholder_in_a_text_stays_text_and_every_role_may_have_an_image() {
    for name in FAMILIES {
        let model = &mut small(folder(name)).load().unwrap();
        let [wide, _] = pictures();
        let own = cells(&answered(model, Request::chat("a").image(wide.clone())));
        let spellings = "<image><start_of_image><image_soft_token>[IMG]<|image_pad|><|image|>";
        assert_eq!(cells(&answered(model, Request::chat(spellings).image(wide.clone()))), own, "{name}");

        let call = ToolCall::new("one", "look", "{}");
        let messages = [
            Message::system("be brief").with_image(wide.clone()),
            Message::user("look"),
            Message::assistant("").with_tool_calls(&[call]),
            Message::tool_result("one", spellings).with_image(wide).with_text(spellings),
        ];
        assert_eq!(cells(&answered(model, Request::conversation(messages))), 2 * own, "{name}");
    }
}

#[test]
fn a_limit_on_tokens_scales_images_down() {
    for name in ["smolvlm", "mistral3", "qwen3.5", "gemma4"] {
        let request = || Request::chat("a").image(pictures()[0].clone());
        let [usual, limited] = [usize::MAX, 20]
            .map(|most| cells(&answered(&mut small(folder(name)).max_image_tokens(most).load().unwrap(), request())));
        assert!(usual > 20 && (8..=20).contains(&limited), "{name}: {usual} and {limited}");
    }
}

#[test]
fn a_model_whose_tower_is_missing_or_foreign_runs_on_text_and_says_why() {
    assert!(refusal(builder(STORY)).contains("reads only text: it has no vision tower"));
    assert!(refusal(small(folder("gemma3")).vision(false)).contains("loaded to read only text"));
    let copy = copy_of(folder("gemma3"));
    fs::remove_file(copy.path().join("preprocessor_config.json")).unwrap();
    assert!(refusal(small(copy.path())).contains("preprocessor_config.json: the file is missing"));

    let [model, mmproj] = ["tiny-F16.gguf", "mmproj-tiny-F16.gguf"].map(|name| copy.path().join("gguf").join(name));
    let elsewhere = copy.path().join("tower.gguf");
    fs::rename(&mmproj, &elsewhere).unwrap();
    assert!(refusal(small(&model)).contains("no mmproj file beside it"));
    let (message, expected) = question("gemma3");
    assert_eq!(
        answered(&mut small(&model).mmproj(&elsewhere).load().unwrap(), Request::conversation([message])),
        expected
    );

    fs::copy(gguf("qwen3.5").with_file_name("mmproj-tiny-F16.gguf"), &mmproj).unwrap();
    assert!(refusal(small(&model)).contains("the tokenizer has no `<|image_pad|>`"));
    fs::write(&mmproj, &fs::read(&elsewhere).unwrap()[..5000]).unwrap();
    assert!(refusal(small(&model)).contains("mmproj-tiny-F16.gguf"));
    for (insisting, problem) in
        [(small(&model).vision(true), "cannot be used"), (small(&model).mmproj(&model), "is no mmproj")]
    {
        assert!(insisting.load().err().unwrap().to_string().contains(problem), "{problem}");
    }
}

#[test]
fn a_tower_takes_only_the_memory_that_text_has_no_use_for_unless_it_is_asked_for() {
    let copy = copy_of(folder("qwen3.5"));
    let mut text = json(copy.path().join("config.json"))["text_config"].take();
    text["max_position_embeddings"] = 30_000.into();
    set_key(copy.path().join("config.json"), "text_config", text);
    let plan = |more: &[&str]| -> Value {
        let ran = ternion(&[&["plan", "--json", "-m", copy.path().to_str().unwrap()], more].concat(), b"");
        serde_json::from_str(&ran.stdout).expect(&ran.stderr)
    };
    let (roomy, blind) = (plan(&[]), plan(&["--vision", "never"]));
    let [model, tower, cache] = [&roomy["memory_bytes"], &roomy["vision_tower"]["memory_bytes"], &blind["cache_bytes"]]
        .map(|it| it.as_u64().unwrap());
    assert!(blind["vision_tower"].is_null() && roomy["context"] == 30_000);
    let mut towers = Vec::new();
    for budget in [model + tower, model + tower - cache / 2, model - cache / 2] {
        let [usual, blind] = [&[][..], &["--vision", "never"]]
            .map(|more| plan(&[&["--max-memory", &format!("{budget}B")], more].concat()));
        assert_eq!(usual["context"], blind["context"]);
        let of_tower = usual["vision_tower"]["memory_bytes"].as_u64();
        assert!(usual["memory_bytes"].as_u64().unwrap() + of_tower.unwrap_or(0) <= budget);
        towers.push(of_tower);
    }
    assert_eq!(towers, [Some(tower), None, None]);

    let budget = model + tower - cache / 2;
    assert!(refusal(builder(copy.path()).max_memory(budget)).contains("its vision tower needs"));
    let (mut insisting, (message, expected)) =
        (builder(copy.path()).max_memory(budget).vision(true).load().unwrap(), question("qwen3.5"));
    assert!((4096..30_000).contains(&insisting.context_size()));
    assert_eq!(answered(&mut insisting, Request::conversation([message])), expected);
    if device() != "cpu" {
        let spread = plan(&["--device", &format!("{},cpu", device()), "--max-memory", &format!("{budget}B")]);
        assert_eq!(spread["vision_tower"]["device"], "cpu");
    }
}

#[test]
fn the_commands_put_images_before_the_text() {
    let (model, room) = (folder("qwen3.5"), tempfile::tempdir().unwrap());
    let request = pictures().into_iter().fold(Request::chat("what is it"), Request::image);
    let [prompt, tokens] = answered(&mut small(&model).load().unwrap(), request);
    let spaced = room.path().join("a wide one.png");
    fs::copy(folder(PICTURES[0]), &spaced).unwrap();
    let [model, wide, tall] = [model, spaced, folder(PICTURES[1])].map(|path| path.to_str().unwrap().to_owned());
    let usual = ["-m", &model, "-n", "6", "--ctx-size", "512"];

    let ran = ternion(
        &[&["generate", "--json", "--image", &wide, "--image", &tall, "-p", "what is it"], &usual[..]].concat(),
        b"",
    );
    let generated: Value = serde_json::from_str(&ran.stdout).expect(&ran.stderr);
    assert_eq!([ids(&generated["prompt_tokens"]), ids(&generated["tokens"])], [prompt, tokens]);
    let text = generated["text"].as_str().unwrap();

    let typed = format!("/image \"{wide}\"\n/image {tall}\nwhat is it\n");
    let chat = |typed: &str| ternion(&[&["chat", "--no-history"], &usual[..]].concat(), typed.as_bytes()).stdout;
    let saved = room.path().join("chat.json").display().to_string();
    let both = chat(&format!("{typed}/save {saved}\nand now\n"));
    assert_eq!(both.strip_prefix(&format!("{text}\n")), Some(&*chat(&format!("/load {saved}\nand now\n"))));

    let part = |path: &String| {
        let data = base64::prelude::BASE64_STANDARD.encode(fs::read(path).unwrap());
        json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{data}")}})
    };
    let line = json!({"messages": [{"role": "user", "content": [part(&wide), part(&tall), {"type": "text", "text": "what is it"}]}]});
    let [input, output] = ["in.jsonl", "out.jsonl"].map(|name| room.path().join(name).to_str().unwrap().to_owned());
    fs::write(&input, line.to_string()).unwrap();
    let ran = ternion(&[&["batch", &input, "-o", &output], &usual[..]].concat(), b"");
    assert_eq!(json(&output)["response"]["body"]["choices"][0]["message"]["content"], text, "{}", ran.stderr);

    let ran = ternion(&[&["generate", "--image", &input, "-p", "a"], &usual[..]].concat(), b"");
    assert!(ran.status == 1 && ran.stderr.contains("in.jsonl: only PNG, JPEG, WebP and GIF"), "{}", ran.stderr);
}
