//! Adapters that a request chooses by its model's name.

use serde_json::{Value, json};

use super::command::Process;
use crate::adapters::adapter;
use crate::commands::ternion;
use crate::support::data;

#[test]
fn a_named_adapter_is_listed_and_answers_as_it_does_alone_and_a_misspelt_one_is_not_the_base() {
    let (base, place) = (data("qwen3").to_str().unwrap().to_owned(), adapter("qwen3"));
    let server = Process::of_model(&format!("base={base}"), &["--adapter", &format!("tuned={place}")]);
    let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
    let url = |path: &str| format!("http://{}{path}", server.address);
    let read =
        |mut it: ureq::http::Response<ureq::Body>| it.body_mut().read_to_string().unwrap().parse::<Value>().unwrap();
    let post = |path: &str, body: Value| read(agent.post(url(path)).send(body.to_string()).unwrap());
    let complete = |model: Option<&str>| {
        post("/v1/completions", json!({"model": model, "prompt": "the fox", "max_tokens": 8, "temperature": 0}))
    };
    let alone = |more: &[&str]| {
        let generate = ["generate", "-m", &base, "--raw", "-p", "the fox", "-n", "8", "--temp", "0", "--json"];
        ternion(&[&generate, more].concat(), b"").stdout.parse::<Value>().unwrap()["text"].clone()
    };
    let (plain, adapted) = (alone(&[]), alone(&["--adapter", &place]));
    assert_ne!(plain, adapted);

    let listed = read(agent.get(url("/v1/models")).call().unwrap());
    assert_eq!([&listed["data"][0]["id"], &listed["data"][1]["id"]], ["base", "tuned"]);
    for (asked, name, text) in
        [(None, "base", &plain), (Some("base"), "base", &plain), (Some("tuned"), "tuned", &adapted)]
    {
        let answer = complete(asked);
        assert_eq!((&answer["model"], &answer["choices"][0]["text"]), (&json!(name), text));
    }
    let options = json!({"num_predict": 8, "temperature": 0});
    let request =
        json!({"model": "tuned:latest", "prompt": "the fox", "raw": true, "stream": false, "options": options});
    assert_eq!(post("/api/generate", request)["response"], adapted);
    assert_eq!(complete(Some("tunde"))["error"]["code"], "model_not_found");
}
