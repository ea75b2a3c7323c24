//! No request keeps the others waiting.

use serde_json::json;
use ternion_server::{Access, Defaults};

use super::rig::{CHAT, COMPLETIONS, Server, fox, read_until, with};
use crate::support::eventually;

#[test]
fn a_newcomer_is_answered_within_a_few_steps_beside_a_request_that_fills_the_batch_and_the_queue() {
    let long = json!({"stream": true, "max_tokens": 900, "ignore_eos": true});
    let choices = with(fox(long.clone()), json!({"n": 20}));
    let prompts = with(long, json!({"prompt": Vec::from_iter((0..20).map(|it| format!("Day {it}")))}));
    for (route, greedy) in [(CHAT, choices), (COMPLETIONS, prompts)] {
        let server = Server::with(4, 16, Access::default(), Defaults::default());
        let mut stream = server.open(route, &greedy);
        read_until(&mut stream, "HTTP/1.1 200");
        eventually("a full batch", || server.service.activity().running == 4);
        server.hold_after(0);
        server.wait_until_held();
        // A second one like it is more than its share.
        assert_eq!(server.post(route, &greedy).status, 429);

        let mut newcomer = server.open(CHAT, &fox(json!({"stream": true})));
        read_until(&mut newcomer, "HTTP/1.1 200");
        server.hold_after(20);
        read_until(&mut newcomer, "data: [DONE]");
        assert_eq!(server.service.activity().preemptions, 1);
        drop(stream);
        server.release();
        eventually("an idle server", || server.service.activity().running + server.service.activity().waiting == 0);
    }
}
