//! `ternion serve`

mod offers;
mod shelf;
mod socket;

use std::io;
use std::path::Path;
use std::sync::Arc;

use ternion_engine::megabytes;
use ternion_server::{Access, Catalog, Endpoint, Hosts, KeepAlive, Models};
use ternion_service::Service;
use tokio::sync::{Notify, SetOnce};

use self::offers::Source;
use self::shelf::{Settings, Shelf};
use super::options::{LoadOptions, RandomOptions, RequestOptions, TemplateOption};
use super::signals::StopSignals;
use super::{Failure, Outcome, runtime, stderr, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// A folder, a GGUF file or a hub name, with an optional name for requests; may be given more than once [default: every model that `ternion list` shows]
    #[arg(value_name = "[NAME=]MODEL", conflicts_with_all = ["random", "weights", "head"])]
    plain_models: Vec<String>,
    /// A model, as an option
    #[arg(short, long, value_name = "[NAME=]MODEL", conflicts_with_all = ["random", "weights", "head"])]
    model: Vec<String>,
    #[command(flatten)]
    random: RandomOptions,
    /// Unload a model that has been idle for this long, such as 90s or 1h; -1 is never [default: 5m, or never if one model is named]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    keep_alive: Option<KeepAlive>,
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes any free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Require this key, as a bearer token or as x-api-key, on every route but /health and the chat page's files
    #[arg(long, value_name = "KEY", env = "TERNION_API_KEY", hide_env_values = true, allow_hyphen_values = true)]
    api_key: Option<String>,
    /// Let web pages of this origin call, such as `https://example.org`, or * for all; may be given more than once
    #[arg(long, value_name = "ORIGIN", value_parser = origin)]
    allow_origin: Vec<String>,
    /// Answer to this host name, such as a proxy's, or * for all; may be given more than once [default: on loopback with no key, only local names]
    #[arg(long, value_name = "NAME", value_parser = host_name)]
    allow_host: Vec<String>,
    /// The name of the one model, as NAME= gives it
    #[arg(long, visible_alias = "served-model-name", alias = "served_model_name", value_name = "NAME")]
    alias: Option<String>,
    #[command(flatten)]
    template: TemplateOption,
    /// The most sequences that wait beside a full batch; further requests get status 429
    #[arg(long, value_name = "N", default_value_t = Service::DEFAULT_QUEUE)]
    max_queue: usize,
    #[command(flatten)]
    requests: RequestOptions,
    #[command(flatten)]
    load: LoadOptions,
}

pub fn run(args: Args) -> Outcome {
    let defaults = args.requests.defaults()?;
    let named = args.named_models()?;
    let api_key = args.api_key()?;
    let runtime = runtime::start()?;
    // The server listens while the model loads, so a port that is taken is found at once, and `/health` answers.
    let cannot_listen = |cause| args.cannot_listen(&cause);
    let listener = runtime.block_on(socket::listen(args.host(), args.port)).map_err(cannot_listen)?;
    let address = listener.local_addr().map_err(cannot_listen)?;
    if !address.ip().is_loopback() && api_key.is_none() {
        tracing::warn!("anyone who can reach {address} may use the model; set --api-key or TERNION_API_KEY");
    }
    let hosts = args.hosts(address.ip().is_loopback() && api_key.is_none());
    let access = Access { api_key, origins: args.allow_origin.clone(), hosts };
    let endpoint = Endpoint { listener, max_connections: socket::max_connections(), access };
    let ready = Arc::<SetOnce<Arc<Models>>>::default();
    let stop = Arc::<Notify>::default();
    let server = runtime.spawn({
        let ready = ready.clone();
        let stop = stop.clone();
        async move { ternion_server::serve(endpoint, async { ready.wait().await.clone() }, stop.notified()).await }
    });

    let only = if let [(name, ..)] = &named[..] { Some(name.clone()) } else { None };
    let Args { load, max_queue, keep_alive, requests, template, .. } = args;
    let settings = Settings {
        load,
        template: template.read()?,
        max_batch: requests.max_batch,
        max_queue,
        defaults: defaults.clone(),
    };
    let shelf = Arc::new(Shelf::open(settings, named)?);
    let keep_alive = keep_alive.unwrap_or(if only.is_some() { KeepAlive::FOREVER } else { KeepAlive::USUAL });
    let models = Models::new(shelf.clone(), defaults, keep_alive).map_err(runtime::failure)?;
    match only {
        Some(name) => runtime.block_on(models.preload(&name)).map_err(Failure::Failed)?,
        None => introduce(&shelf),
    }
    stderr::never_block().map_err(runtime::failure)?;

    runtime.block_on(async {
        let mut signals = StopSignals::catch()?;
        // Nothing else sets it.
        let _ = ready.set(models);
        terminal::note(format_args!("listening on http://{address}"));
        let second_signal = async {
            signals.next().await;
            stop.notify_one();
            terminal::note(format_args!("finishing any running requests; another signal drops them"));
            signals.next().await;
        };
        tokio::select! {
            served = server => served.map_err(|cause| Failure::Failed(format!("the server failed: {cause}"))),
            () = second_signal => Err(Failure::Failed("stopped before the running requests were finished".into())),
        }
    })
}

fn introduce(shelf: &Shelf) {
    let names = Vec::from_iter(shelf.entries().iter().map(|entry| entry.name.clone()));
    if names.is_empty() {
        return tracing::warn!(
            "no model has been downloaded; any that `ternion pull owner/name` fetches will be served"
        );
    }
    let (device, budget, names) = (shelf.device(), megabytes(shelf.budgets()[0]), names.join(", "));
    terminal::note(format_args!("loading these on {device} as they are asked for, within {budget}: {names}"));
}

impl Args {
    /// Each one's name, what was given for it, and its source if that is no checkpoint.
    fn named_models(&self) -> Outcome<Vec<(String, String, Option<Source>)>> {
        let random = self.random.read()?.zip(self.random.shape.clone());
        let mut named = Vec::from_iter(
            random.map(|((config, weights), shape)| (shape.clone(), shape, Some(Source::Random(config, weights)))),
        );
        for model in self.plain_models.iter().chain(&self.model) {
            // A path or an address may have an equals sign of its own.
            let parts = model.split_once('=').filter(|(name, _)| !name.contains('?') && !Path::new(model).exists());
            let (name, given) = parts.unwrap_or((model, model));
            if name.is_empty() || named.iter().any(|(earlier, ..)| earlier == name) {
                return Err(Failure::Usage(format!(
                    "`{model}` needs a name that no other model has; give it as NAME=MODEL"
                )));
            }
            named.push((name.into(), given.into(), None));
        }
        match (&self.alias, &mut named[..]) {
            (None, _) => {}
            (Some(alias), [(name, ..)]) => name.clone_from(alias),
            (Some(_), _) => {
                return Err(Failure::Usage("--alias needs exactly one model; name several as -m NAME=MODEL".into()));
            }
        }
        Ok(named)
    }

    /// It is checked here, since the parser's message would repeat it.
    fn api_key(&self) -> Outcome<Option<String>> {
        // A key that was read from a file may end in a newline.
        let api_key = self.api_key.as_ref().map(|key| key.trim().to_owned());
        if api_key.as_ref().is_some_and(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic())) {
            let problem = "the API key (--api-key or TERNION_API_KEY) must be visible ASCII characters, at least one";
            return Err(Failure::Usage(problem.into()));
        }
        Ok(api_key)
    }

    fn host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }

    /// `is_private` is true if only its address keeps others from the server.
    fn hosts(&self, is_private: bool) -> Hosts {
        if self.allow_host.iter().any(|host| host == "*") || self.allow_host.is_empty() && !is_private {
            return Hosts::Any;
        }
        Hosts::LocalAnd(self.allow_host.iter().cloned().chain([self.host().to_ascii_lowercase()]).collect())
    }

    fn cannot_listen(&self, cause: &io::Error) -> Failure {
        let option = match cause.kind() == io::ErrorKind::AddrInUse || cause.kind() == io::ErrorKind::PermissionDenied {
            true => "--port",
            false => "--host",
        };
        Failure::Failed(format!("cannot listen on {} port {}: {cause}; choose another {option}", self.host, self.port))
    }
}

/// As browsers send it: a scheme and a host, with no path.
fn origin(text: &str) -> Result<String, &'static str> {
    let origin = text.trim_end_matches('/').to_ascii_lowercase();
    let well_formed =
        origin == "*" || origin.split_once("://").is_some_and(|(_, host)| !host.contains(['/', ',', '*']));
    well_formed.then_some(origin).ok_or("give one scheme and host, such as http://localhost:3000, or *")
}

/// As a `Host` header has it, without the port.
fn host_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim_end_matches('.').to_ascii_lowercase();
    let is_name = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    (is_name || name == "*")
        .then_some(name)
        .ok_or("give one name with no scheme or port, such as llm.example.org, or *")
}
