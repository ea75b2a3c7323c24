//! `ternion serve`

mod socket;

use std::io;
use std::sync::Arc;

use ternion_engine::megabytes;
use ternion_server::{Access, Api, Endpoint, Hosts};
use ternion_service::Service;
use tokio::sync::{Notify, SetOnce};

use super::options::{LoadOptions, RequestOptions, TemplateOption, WeightOptions, check_defaults, with};
use super::signals::StopSignals;
use super::{Failure, Outcome, runtime, stderr, terminal};
use crate::ModelBuilder;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    weights: WeightOptions,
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
    /// The model's name in responses [default: as given to --model]
    #[arg(long, value_name = "NAME")]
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
    let loaded = Arc::<SetOnce<Arc<Api>>>::default();
    let stop = Arc::<Notify>::default();
    let server = runtime.spawn({
        let loaded = loaded.clone();
        let stop = stop.clone();
        async move { ternion_server::serve(endpoint, async { loaded.wait().await.clone() }, stop.notified()).await }
    });

    let builder = args.template.apply(args.weights.builder(&args.load))?.max_queue(args.max_queue);
    let mut builder = with(builder, args.requests.max_batch, ModelBuilder::max_batch);
    let (engine, prompter) = args.weights.load_shared(&mut builder)?;
    let memory = megabytes(engine.memory().total());
    let model = builder.share(engine, prompter)?;
    check_defaults(&defaults, &model.service)?;
    let name = args.alias.as_deref().unwrap_or(args.weights.name());
    stderr::never_block().map_err(runtime::failure)?;

    runtime.block_on(async {
        let mut signals = StopSignals::catch()?;
        // Nothing else sets it.
        let _ = loaded.set(Api::new(model.service.clone(), name.into(), defaults));
        let device = model.device();
        let context = model.context_size();
        let batch = model.max_batch();
        terminal::note(format_args!("{name} on {device}: a context of {context}, a batch of {batch}, and {memory}"));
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

impl Args {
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
