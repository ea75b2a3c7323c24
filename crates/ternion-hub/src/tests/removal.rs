//! Deleting from the cache.

use std::fs;
use std::path::PathBuf;

use super::gguf::{FILE_BYTES, file, release};
use super::{CHECKS, CONFIG, Fault, MODEL, Name, Setup, WEIGHTS, refused, weights};
use crate::{Result, removal};

impl Setup {
    pub(super) fn remove(&self, suffixes: &str) -> Result<u64> {
        removal::remove(self.cache.path(), Name::parse(&format!("{MODEL}{suffixes}")).unwrap(), CHECKS)
    }

    fn root(&self) -> PathBuf {
        self.cache.path().join("models--owner--name")
    }

    fn names(&self) -> Vec<String> {
        self.listed().into_iter().map(|(name, _)| name).collect()
    }
}

#[test]
#[cfg_attr(not(unix), ignore = "without links, revisions share nothing")]
fn a_revision_takes_only_its_own_blobs_with_it() {
    let setup = Setup::new();
    setup.hub.state().revisions = vec!["v1".into(), "v2".into()];
    let main = setup.fetch().unwrap();
    assert_eq!(setup.get("@v1").unwrap(), main);
    setup.commit("beef").put(CONFIG, r#"{"model_type":"qwen2"}"#).get("@v2").unwrap();

    assert_eq!([setup.remove("@v2").unwrap(), setup.remove("@v1").unwrap()], [22, 0]);
    assert_eq!((setup.names(), fs::read(main.join(WEIGHTS)).unwrap()), (vec![String::new()], weights()));
    for gone in ["refs/v1", "refs/v2", "snapshots/beef", ".no_exist/beef"] {
        assert!(!setup.root().join(gone).exists(), "{gone}");
    }
    refused(setup.remove("@v2"), &["has no owner/name@v2; it has these:\n  owner/name"]);
    assert_eq!((setup.remove("@c0ffee").unwrap(), setup.root().exists()), (1028, false));
}

#[test]
#[cfg_attr(not(unix), ignore = "without links, revisions share nothing")]
fn a_quantization_goes_from_one_revision_or_from_all() {
    let setup = release(&["m-Q4_0.gguf", "m-Q8_0.gguf"]);
    setup.put("m-UD-Q8_0.gguf", file("m-Q8_0.gguf"));
    for commit in ["c0ffee", "beef"] {
        [":Q4_0", ":Q8_0", ":UD-Q8_0"].into_iter().for_each(|tag| drop(setup.commit(commit).get(tag).unwrap()));
    }
    assert_eq!([setup.remove("@c0ffee:Q4_0").unwrap(), setup.remove(":q8_0").unwrap()], [0, 0]);
    assert_eq!(setup.names(), [":Q4_0", ":UD-Q8_0", "@c0ffee:UD-Q8_0"]);
    assert_eq!(setup.remove(":UD-Q8_0").unwrap(), FILE_BYTES);
    assert_eq!(fs::read(setup.root().join("snapshots/beef/m-Q4_0.gguf")).unwrap(), file("m-Q4_0.gguf"));
    assert_eq!((setup.remove(":Q4_0").unwrap(), setup.root().exists()), (FILE_BYTES, false));
}

#[test]
#[cfg_attr(not(unix), ignore = "without links, revisions share nothing")]
fn a_draft_head_and_a_vision_tower_go_with_the_last_model_that_uses_them() {
    let setup = release(&["m-Q4_0.gguf", "m-Q8_0.gguf", "mtp-m-Q8_0.gguf", "mmproj-F16.gguf"]);
    [":Q4_0", ":Q8_0"].into_iter().for_each(|tag| drop(setup.get(tag).unwrap()));
    assert_eq!([setup.remove(":Q8_0").unwrap(), setup.remove(":Q4_0").unwrap()], [FILE_BYTES, 3 * FILE_BYTES]);
}

#[test]
fn a_bare_name_takes_unfinished_files_too_and_no_other_model() {
    let setup = Setup::new();
    let other = setup.cache.path().join("models--owner--name2/blobs");
    fs::create_dir_all(&other).unwrap();
    refused(setup.remove(""), &["has no owner/name"]);
    setup.fault(Fault::BreaksAt(300)).fails_with("run again");
    assert_eq!((setup.remove("").unwrap(), setup.root().exists(), other.exists()), (328, false, true));
}

#[test]
#[cfg(unix)]
fn nothing_is_deleted_through_a_link() {
    let setup = Setup::new();
    let snapshot = setup.fetch().unwrap();
    let store = setup.cache.path().join("blobs/ab");
    let blob = fs::canonicalize(snapshot.join(WEIGHTS)).unwrap();
    // As Python leaves a file that several models share.
    fs::create_dir_all(&store).and_then(|()| fs::rename(&blob, store.join("shared"))).unwrap();
    std::os::unix::fs::symlink(store.join("shared"), &blob).unwrap();
    std::os::unix::fs::symlink(&store, snapshot.join("folder")).unwrap();
    assert_eq!(setup.listed(), [(String::new(), 1028)]);
    assert_eq!(setup.remove("@main").unwrap(), 28);
    assert_eq!(fs::read(store.join("shared")).unwrap(), weights());
}
