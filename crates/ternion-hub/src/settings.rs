//! The environment variables that Hugging Face's clients share.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use crate::{Error, Result};

pub struct Settings {
    pub cache: PathBuf,
    pub offline: bool,
    /// A variable that is wrong fails only what needs the hub.
    pub connection: Result<Connection, String>,
}

pub struct Connection {
    /// The hub's address, with no slash at the end.
    pub endpoint: String,
    pub token: Option<String>,
    /// How long the hub may stay silent.
    pub timeout: Duration,
    pub proxy: Option<ureq::Proxy>,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(|name| env::var_os(name), env::home_dir())
    }

    pub fn from_variables(lookup: impl Fn(&str) -> Option<OsString>, user_home: Option<PathBuf>) -> Result<Self> {
        let variable = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name: &str| variable(name).map(|value| value.to_string_lossy().trim().to_owned());
        let path = |name: &str| {
            let path = PathBuf::from(variable(name)?);
            let expanded = path.strip_prefix("~").ok().and_then(|rest| Some(user_home.as_ref()?.join(rest)));
            Some(expanded.unwrap_or(path))
        };
        let is_on = |value: String| matches!(value.to_lowercase().as_str(), "1" | "true" | "yes" | "on");

        let caches = path("XDG_CACHE_HOME").or_else(|| Some(user_home.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let cache = cache.or_else(|| Some(home.as_ref()?.join("hub")));
        let token_file = path("HF_TOKEN_PATH").or_else(|| Some(home?.join("token")));
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"));
        let token = token.or_else(|| Some(fs::read_to_string(token_file?).ok()?.trim().to_owned()));
        let withholds_token = text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on);

        Ok(Self {
            cache: cache.ok_or_else(|| Error::Environment("there is no home folder; set HF_HOME".into()))?,
            offline: text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE")).is_some_and(is_on),
            connection: Connection::new(token.filter(|token| !token.is_empty() && !withholds_token), text),
        })
    }
}

impl Connection {
    fn new(token: Option<String>, text: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        if !endpoint.starts_with("https://") && !endpoint.starts_with("http://") {
            return Err(format!("HF_ENDPOINT must start with https:// or http://: `{endpoint}`"));
        }
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Some(30), |text| text.parse::<u32>().ok());
        let seconds = seconds
            .filter(|&seconds| seconds > 0)
            .ok_or("HF_HUB_DOWNLOAD_TIMEOUT must be a positive whole number of seconds")?;
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            token,
            timeout: Duration::from_secs(seconds.into()),
            proxy: proxy(&endpoint, text)?,
        })
    }
}

/// As curl and Python read the variables. The HTTP library would put `ALL_PROXY` first, and match no subdomains.
fn proxy(endpoint: &str, text: impl Fn(&str) -> Option<String>) -> Result<Option<ureq::Proxy>, String> {
    let either = |name: &str| text(&name.to_lowercase()).or_else(|| text(name));
    let names = [if endpoint.starts_with("https") { "HTTPS_PROXY" } else { "HTTP_PROXY" }, "ALL_PROXY"];
    let Some((name, address)) = names.into_iter().find_map(|name| Some((name, either(name)?))) else { return Ok(None) };
    // The address is not shown, since it may hold a password.
    let unusable = |_| format!("{name} is not the address of an HTTP or SOCKS proxy");
    let given = ureq::Proxy::new(&address).map_err(unusable)?;
    let mut proxy = ureq::Proxy::builder(given.protocol()).host(given.host()).port(given.port());
    if let Some(user) = given.username() {
        proxy = proxy.username(user);
    }
    if let Some(password) = given.password() {
        proxy = proxy.password(password);
    }
    for host in either("NO_PROXY").unwrap_or_default().split(',').map(str::trim).filter(|host| !host.is_empty()) {
        proxy = proxy.no_proxy(host).no_proxy(&format!(".{}", host.trim_start_matches(['*', '.'])));
    }
    proxy.build().map(Some).map_err(unusable)
}
