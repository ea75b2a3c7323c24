//! The environment variables that Hugging Face's clients share.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use crate::{Error, Result};

pub struct Settings {
    /// The hub's address, with no slash at the end.
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub offline: bool,
    /// How long the hub may stay silent.
    pub timeout: Duration,
    pub proxy: Option<ureq::Proxy>,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let settings = Self::from_variables(|name| env::var_os(name), env::home_dir())?;
        Ok(Self { proxy: ureq::Proxy::try_from_env(), ..settings })
    }

    pub fn from_variables(lookup: impl Fn(&str) -> Option<OsString>, user_home: Option<PathBuf>) -> Result<Self> {
        let variable = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name: &str| variable(name).map(|value| value.to_string_lossy().trim().to_owned());
        let path = |name: &str| {
            let path = PathBuf::from(variable(name)?);
            let expanded = path.strip_prefix("~").ok().and_then(|rest| Some(user_home.as_ref()?.join(rest)));
            Some(expanded.unwrap_or(path))
        };

        let caches = path("XDG_CACHE_HOME").or_else(|| Some(user_home.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let cache = path("HF_HUB_CACHE").or_else(|| Some(home.as_ref()?.join("hub")));
        let token_file = path("HF_TOKEN_PATH").or_else(|| Some(home?.join("token")));
        let token = text("HF_TOKEN").or_else(|| Some(fs::read_to_string(token_file?).ok()?.trim().to_owned()));

        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        if !endpoint.starts_with("https://") && !endpoint.starts_with("http://") {
            return Err(Error::Environment(format!("HF_ENDPOINT must start with https:// or http://: `{endpoint}`")));
        }
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Some(30), |text| text.parse::<u32>().ok());
        let seconds = seconds.filter(|&seconds| seconds > 0).ok_or_else(|| {
            Error::Environment("HF_HUB_DOWNLOAD_TIMEOUT must be a positive whole number of seconds".into())
        })?;
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.filter(|token| !token.is_empty()),
            cache: cache.ok_or_else(|| Error::Environment("there is no home folder; set HF_HOME".into()))?,
            offline: text("HF_HUB_OFFLINE")
                .is_some_and(|value| matches!(value.to_lowercase().as_str(), "1" | "true" | "yes" | "on")),
            timeout: Duration::from_secs(seconds.into()),
            proxy: None,
        })
    }
}
