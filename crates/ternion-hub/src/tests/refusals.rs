//! A hub that refuses, is busy, or answers wrongly.

use std::fs;

use ternion_formats::file::{CHAT_TEMPLATE_JSON, CONFIG, TOKENIZER, WEIGHTS};

use super::mock::Fault;
use super::{Recorder, Setup, fetch, refused, weights};
use crate::Purpose;

#[test]
fn a_gated_model_takes_the_right_token() {
    let mut setup = Setup::new();
    setup.fault(Fault::Gated).fails_with("your token cannot read it");
    setup.connection().token = None;
    setup.fails_with("set HF_TOKEN");
    setup.connection().token = Some("granted".into());
    assert!(setup.fetch().unwrap().join(WEIGHTS).is_file());
}

#[test]
fn a_pull_does_not_settle_for_an_old_copy() {
    let setup = Setup::new();
    setup.fetch().unwrap();
    refused(setup.fault(Fault::Down).get_for(Purpose::Pull, ""), &["cannot pull owner/name", "cannot be reached"]);
}

#[test]
fn failures_name_their_cause() {
    Setup::new().without(CONFIG).fails_with(CONFIG);
    Setup::new().without(CONFIG).fault(Fault::NoListing).fails_with("asked for GGUF files");
    Setup::new().without(TOKENIZER).fails_with(TOKENIZER);
    Setup::new().without(WEIGHTS).fails_with("no such file, and no GGUF file either");
    Setup::new().fault(Fault::Gated).fails_with("gated");
    Setup::new().fault(Fault::Down).fails_with("cannot be reached");
    Setup::new().fault(Fault::HostileEtag).fails_with("no usable ETag");
    Setup::new().fault(Fault::SendsExtra).fails_with("more than the stated 1000 bytes");
    for (fault, cause) in [
        (Fault::Answers("429 Too Many Requests\nretry-after: 0"), "429 Too Many Requests; try again later"),
        (Fault::Answers("429 Too Many Requests\nratelimit: \"api\";r=0;t=900\nretry-after: 0"), "try again later"),
        (Fault::Answers("401 Unauthorized\nx-error-message: Invalid credentials in Authorization header"), "expired"),
        (Fault::Answers("403 Forbidden\nx-error-message: Access to this resource is disabled."), "is disabled"),
        (Fault::Answers("200 OK"), "without naming a revision"),
        (Fault::Answers("200 OK\nx-repo-commit: ../../escaped"), "without naming a revision"),
        (Fault::Answers("302 Found\nlocation: /again"), "too many redirects"),
        (Fault::StorageAnswers("503 Busy\nretry-after: 0"), "model.safetensors of owner/name: the hub answered 503"),
        (Fault::StorageAnswers("206 Partial Content\ncontent-range: bytes 7-999/1000"), "wrong range"),
    ] {
        Setup::new().fault(fault).fails_with(cause);
    }
}

#[test]
fn a_mistyped_folder_gets_both_explanations_and_leaves_no_trace() {
    let setup = Setup::new();
    let message = fetch("models/stroy", &setup.settings, &mut Recorder::default()).unwrap_err().to_string();
    assert!(
        message.contains("no file or folder `models/stroy` exists") && message.contains("has no such model"),
        "{message}"
    );
    assert_eq!(fs::read_dir(setup.cache.path()).unwrap().count(), 0);
}

#[test]
fn a_full_or_read_only_cache_gives_the_remedy() {
    use std::io::ErrorKind::{NotFound, PermissionDenied, ReadOnlyFilesystem, StorageFull};
    let advises = |kind: std::io::ErrorKind| {
        let made = crate::cache::create("/".as_ref(), |_| Err::<(), _>(kind.into()));
        made.unwrap_err().to_string().contains("set HF_HUB_CACHE")
    };
    assert_eq!([StorageFull, ReadOnlyFilesystem, PermissionDenied, NotFound].map(advises), [true, true, true, false]);
}

#[test]
fn a_busy_hub_is_asked_again_unless_there_is_a_cached_copy() {
    let setup = Setup::new();
    let folder = setup.fault(Fault::Busy("429 Too Many Requests\nretry-after: 0")).fetch().unwrap();
    assert_eq!(fs::read(folder.join(WEIGHTS)).unwrap(), weights());
    setup.requests();
    assert_eq!((setup.fetch().unwrap(), setup.requests().len()), (folder, 1));
}

#[test]
fn only_the_hubs_own_word_that_a_file_is_absent_is_remembered() {
    for (fault, arrives) in [(Fault::BareAbsence, true), (Fault::None, false)] {
        let setup = Setup::new();
        setup.fault(fault).fetch().unwrap();
        let folder = setup.put(CHAT_TEMPLATE_JSON, "{}").fetch().unwrap();
        assert_eq!(folder.join(CHAT_TEMPLATE_JSON).is_file(), arrives);
    }
}
