//! The environment variables.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::Setup;
use crate::{Result, Settings};

fn read_in(home: &Path, variables: &[(&str, &str)]) -> Result<Settings> {
    let lookup = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into());
    Settings::from_variables(lookup, Some(home.into()))
}

#[test]
fn settings_follow_the_variables() {
    let home = TempDir::new().unwrap();
    let read = |variables: &[(&str, &str)]| read_in(home.path(), variables);
    let plain = read(&[("HF_TOKEN", ""), ("HF_HUB_OFFLINE", "0")]).unwrap();
    let hub = plain.connection.unwrap();
    assert_eq!((hub.endpoint.as_str(), hub.token, plain.offline), ("https://huggingface.co", None, false));
    assert_eq!(plain.cache, home.path().join(".cache/huggingface/hub"));

    fs::write(home.path().join("token"), "stored\n").unwrap();
    let moved = read(&[("HF_HOME", "~"), ("HF_HUB_OFFLINE", "TRUE"), ("HF_ENDPOINT", "http://mirror/")]).unwrap();
    let mirror = moved.connection.unwrap();
    assert_eq!((moved.cache, mirror.token.unwrap()), (home.path().join("hub"), "stored".into()));
    assert_eq!((mirror.endpoint.as_str(), moved.offline), ("http://mirror", true));
    assert_eq!(
        read(&[("HF_HOME", "~"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).unwrap().connection.unwrap().token,
        None
    );

    let older = [("HUGGINGFACE_HUB_CACHE", "old"), ("HUGGING_FACE_HUB_TOKEN", "old"), ("TRANSFORMERS_OFFLINE", "1")];
    let old = read(&older).unwrap();
    assert_eq!((old.cache, old.connection.unwrap().token.unwrap(), old.offline), ("old".into(), "old".into(), true));
    let direct = [("HF_HOME", "~"), ("HF_HUB_CACHE", "elsewhere"), ("HF_TOKEN", "given")];
    let direct = read(&[older, direct].concat()).unwrap();
    assert_eq!((direct.cache, direct.connection.unwrap().token.unwrap()), ("elsewhere".into(), "given".into()));
}

#[test]
fn a_wrong_variable_fails_only_what_needs_the_hub() {
    let mut setup = Setup::new();
    let folder = setup.fetch().unwrap();
    let cache = setup.settings.cache.to_str().unwrap().to_owned();
    for wrong in [("HF_ENDPOINT", "mirror"), ("HF_HUB_DOWNLOAD_TIMEOUT", "soon"), ("HTTPS_PROXY", "gopher://own")] {
        setup.settings = read_in("home".as_ref(), &[("HF_HUB_CACHE", &cache), wrong]).unwrap();
        assert!(setup.fetch().unwrap_err().to_string().contains(wrong.0));
        setup.settings.offline = true;
        assert_eq!(setup.fetch().unwrap(), folder);
    }
}

#[test]
fn the_schemes_own_proxy_comes_first_and_exceptions_cover_subdomains() {
    let proxy = |variables: &[(&str, &str)]| read_in("home".as_ref(), variables).unwrap().connection.unwrap().proxy;
    let all = ("all_proxy", "socks5://any:1080");
    let own = proxy(&[all, ("HTTPS_PROXY", "http://me:pass@own:3128"), ("NO_PROXY", "a, corp.test")]).unwrap();
    assert_eq!((own.host(), own.port(), own.username(), own.password()), ("own", 3128, Some("me"), Some("pass")));
    let bypassed = ["corp.test", "hub.corp.test", "othercorp.test"];
    let bypassed = bypassed.map(|host| own.is_no_proxy(&format!("https://{host}").parse().unwrap()));
    assert_eq!(bypassed, [true, true, false]);
    assert_eq!(proxy(&[all, ("HTTP_PROXY", "http://plain")]).unwrap().host(), "any");
    assert!(proxy(&[]).is_none());
}
