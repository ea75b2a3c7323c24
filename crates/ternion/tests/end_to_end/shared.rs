//! The handle that many callers share.

use futures_util::TryStreamExt;
use ternion::{BackendKind, ErrorKind, FinishReason, Message, Reply, Request, SharedModel};

use crate::support::{FOX, STORY, builder, copy_of, data, eventually, set_key};

fn text(reply: &mut Reply) -> String {
    reply.blocking().map(Result::unwrap).collect()
}

/// It goes on to the end of the context.
fn endless() -> Request {
    Request::raw("Once").logit_bias([(500, 100.0)])
}

#[test]
fn threads_and_tasks_each_get_their_own_answer() {
    fn is_shareable<T: Clone + Send + Sync + 'static>(_: &T) {}
    let model = builder(STORY).context_size(128).max_batch(3).load_shared().unwrap();
    is_shareable(&model);
    let own = |token: u32| Request::chat(FOX).logit_bias([(token, 100.0)]).max_tokens(20);
    let threads = [500, 600, 700, 800, 900].map(|token| {
        let model = model.clone();
        std::thread::spawn(move || {
            let mut reply = model.generate(&own(token)).unwrap();
            let text = text(&mut reply);
            assert_eq!((reply.tokens(), reply.finish_reason()), (&[token; 20][..], Some(FinishReason::Length)));
            text
        })
    });
    let reply = model.generate(&own(500)).unwrap();
    // A reply keeps the model loaded.
    drop(model);
    let streamed: String = pollster::block_on(reply.try_collect()).unwrap();
    assert_eq!(streamed, threads.map(|thread| thread.join().unwrap())[0]);
}

#[test]
fn a_full_queue_refuses_and_a_dropped_reply_frees_its_place() {
    let model = builder(STORY).max_batch(1).max_queue(1).load_shared().unwrap();
    let running = model.generate(&endless()).unwrap();
    let waiting = model.generate(&endless()).unwrap();
    assert_eq!(model.generate(&endless()).err().unwrap().kind(), ErrorKind::Busy);
    drop(waiting);
    eventually("a free place", || model.generate(&endless()).is_ok());
    // The place was the waiting request's, since the running one still holds up the next.
    let mut next = None;
    eventually("another", || next.insert(model.generate(&Request::chat(FOX).max_tokens(4))).is_ok());
    drop(running);
    assert_eq!(text(&mut next.unwrap().unwrap()), "Once upon a time");
}

#[test]
fn stop_strings_end_the_text_in_both_kinds_of_model() {
    let mut alone = builder(STORY).load().unwrap();
    let shared = builder(STORY).max_batch(1).load_shared().unwrap();
    let fox = || Request::chat(FOX).max_tokens(4);
    for (request, expected, reason) in [
        (fox().stop("n a ti").stop("never"), "Once upo", FinishReason::Stop),
        (fox().stop("po"), "Once u", FinishReason::Stop),
        (fox().stop("a time and"), "Once upon a time", FinishReason::Length),
    ] {
        let mut generation = alone.generate(&request).unwrap();
        let mut reply = shared.generate(&request).unwrap();
        assert_eq!([generation.by_ref().map(Result::unwrap).collect(), text(&mut reply)], [expected; 2]);
        assert_eq!([generation.finish_reason(), reply.finish_reason()], [Some(reason); 2]);
    }
    assert_eq!(shared.generate(&fox().stop("")).err().unwrap().kind(), ErrorKind::InvalidInput);
}

#[test]
fn the_budget_sizes_the_default_batch() {
    // A GPU's kernels take workspaces out of the budget too, whose size depends on that GPU.
    let on_cpu = || builder(STORY).device(BackendKind::Cpu).no_fuse("head");
    let batch = |bytes| on_cpu().max_memory(bytes).load_shared().unwrap().max_batch();
    assert_eq!([30_000_000, 50_000_000, 100_000_000].map(batch), [2, 4, 8]);
    assert_eq!(builder(STORY).max_batch(0).load_shared().err().unwrap().kind(), ErrorKind::InvalidInput);
}

/// In the fixtures' alphabet, a comma ends the thinking. Only the reply's header has the word that opens it.
const DROPS_THINKING: &str = "{% for m in messages %}{{ m.role }} {{ m.content.split(',')[-1] }}.{% endfor %}\
                              {% if add_generation_prompt %}assistant thinks about it {% endif %}";
const KEEPS_ALL: &str = "{% for m in messages %}{{ m.role }} {{ m.content }}.{% endfor %}\
                         {% if add_generation_prompt %}assistant {% endif %}";

fn letters_model(name: &str, template: &str) -> SharedModel {
    let copy = copy_of(data(name));
    set_key(copy.path().join("config.json"), "max_position_embeddings", 8192.into());
    std::fs::write(copy.path().join("chat_template.jinja"), template).unwrap();
    builder(&copy).context_size(4096).max_batch(1).load_shared().unwrap()
}

#[test]
fn a_long_conversation_with_a_hybrid_model_stays_cached_after_an_unrelated_request() {
    for name in ["qwen3-next", "granitehybrid"] {
        for (template, thinking) in [(KEEPS_ALL, ""), (DROPS_THINKING, ",so be it")] {
            let model = letters_model(name, template);
            let only_letters = |request: Request| request.logit_bias((27..40).map(|token| (token, f32::NEG_INFINITY)));
            let mut messages = vec![Message::user("the quick brown fox jumps over the lazy dog ".repeat(45))];
            for turn in 0..6 {
                let request = only_letters(Request::conversation(messages.clone()).max_tokens(200));
                let mut reply = model.generate(&request).unwrap();
                messages.extend([Message::assistant(text(&mut reply) + thinking), Message::user("and then what")]);
                let cached = reply.cached_tokens();
                let prompt = reply.prompt_tokens().len();
                assert!(turn == 0 || cached * 100 >= prompt * 95, "{name}, turn {turn}: {cached} of {prompt}");

                let unrelated = Request::chat("something else ".repeat(20 + turn)).max_tokens(80);
                text(&mut model.generate(&only_letters(unrelated)).unwrap());
            }
        }
    }
}

#[test]
fn a_hybrid_model_keeps_more_conversations_than_its_batch_holds() {
    let model = letters_model("granitehybrid", DROPS_THINKING);
    let cached = |topic: char| {
        let mut reply =
            model.generate(&Request::chat(format!("{topic} and so on ").repeat(20)).max_tokens(40)).unwrap();
        text(&mut reply);
        reply.cached_tokens()
    };
    assert_eq!([0; 2].map(|_| ('a'..='h').map(cached).sum::<usize>()), [0, 8 * 224]);
}
