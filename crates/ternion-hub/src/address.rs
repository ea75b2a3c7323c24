//! Addresses of the hub's pages, as people paste them.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use crate::fetch::is_gguf;
use crate::name::{MAIN, Name};

const HOSTS: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];

/// The hub name that `text` is the address of, or else `text` itself.
pub fn as_name(text: &str) -> Cow<'_, str> {
    name_in(text).map_or(text.into(), Cow::Owned)
}

fn name_in(address: &str) -> Option<String> {
    let address = ["https://", "http://"].iter().find_map(|scheme| address.strip_prefix(scheme)).unwrap_or(address);
    let page = HOSTS.iter().find_map(|host| address.strip_prefix(host))?.split('#').next()?;
    let (path, query) = page.split_once('?').unwrap_or((page, ""));
    let decode = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
    let parts = Vec::from_iter(path.trim_end_matches('/').split('/').map(decode));
    let (model, rest) = parts.split_at_checked(2)?;
    let model = model.join("/");
    let (revision, quant) = match rest {
        // A model's page shows one of its files in this way.
        [] => (None, query.split('&').find_map(|pair| pair.strip_prefix("show_file_info=")).map(decode)),
        // Large models have a folder for each quantization.
        [view, revision, folders @ ..] if view == "tree" => (Some(revision), folders.last().cloned()),
        [view, revision, file @ ..] if view == "blob" || view == "resolve" => (Some(revision), Some(file.join("/"))),
        _ => return None,
    };
    let is_folder = rest.first().is_some_and(|view| view == "tree");
    let name = Name {
        // Ollama adds this tag to a name that has none.
        model: model.strip_suffix(":latest").unwrap_or(&model),
        revision: revision.map(String::as_str).filter(|&revision| revision != MAIN),
        quant: quant.as_deref().filter(|file| is_folder || is_gguf(file)),
    };
    Some(name.to_string())
}

#[test]
fn an_address_names_its_model_revision_and_file() {
    for (address, name) in [
        ("hf.co/a/b", "a/b"),
        ("hf.co/a/b:Q4_K_M", "a/b:Q4_K_M"),
        ("hf.co/a/b:latest", "a/b"),
        ("https://huggingface.co/a/b/", "a/b"),
        ("http://www.huggingface.co/a/b?library=transformers#usage", "a/b"),
        ("https://huggingface.co/a/b?show_file_info=Q8%2Fb-Q8_0.gguf", "a/b:Q8/b-Q8_0.gguf"),
        ("https://huggingface.co/a/b/tree/main", "a/b"),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F1", "a/b@refs/pr/1"),
        ("https://huggingface.co/a/b/tree/main/UD-Q2_K_XL", "a/b:UD-Q2_K_XL"),
        ("https://huggingface.co/a/b/blob/main/config.json", "a/b"),
        ("https://huggingface.co/a/b/resolve/v1/b-Q4_0.gguf?download=true", "a/b@v1:b-Q4_0.gguf"),
    ] {
        assert_eq!(as_name(address), name);
    }
    for other in ["a/b", "https://huggingface.co/datasets/a/b", "https://huggingface.co.example/a/b", "hf.co/a"] {
        assert_eq!(as_name(other), other);
    }
    assert_eq!(Name::parse(&as_name("hf.co/a/b/tree/..%2F..%2Fc")), None);
}
