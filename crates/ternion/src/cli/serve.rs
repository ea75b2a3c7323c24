//! `ternion serve`

use std::io;
use std::net::TcpListener;

use ternion_engine::megabytes;
use ternion_server::{Access, Api};
use ternion_service::Service;

use super::options::{LoadOptions, RequestOptions, TemplateOption, WeightOptions, check_defaults, with};
use super::signals::StopSignals;
use super::{Failure, Outcome, runtime, terminal};
use crate::{Error, ModelBuilder};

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
    let (defaults, access) = (args.requests.defaults()?, args.access()?);
    // A port that is taken is better found before a long load.
    let cannot_listen = |cause| args.cannot_listen(&cause);
    let listener = TcpListener::bind((args.host.trim_matches(['[', ']']), args.port)).map_err(cannot_listen)?;
    let address = listener.local_addr().map_err(cannot_listen)?;

    let builder = args.template.apply(args.weights.builder(&args.load))?.max_queue(args.max_queue);
    let mut builder = with(builder, args.requests.max_batch, ModelBuilder::max_batch);
    let (mut engine, prompter) = args.weights.load_shared(&mut builder)?;
    engine.claim_memory().map_err(Error::engine)?;
    let memory = megabytes(engine.memory().total());
    let model = builder.share(engine, prompter)?;
    check_defaults(&defaults, &model.service)?;
    let name = args.alias.as_deref().unwrap_or(args.weights.name());
    if !address.ip().is_loopback() && access.api_key.is_none() {
        tracing::warn!("anyone who can reach {address} may use the model; set --api-key or TERNION_API_KEY");
    }

    runtime::start()?.block_on(async {
        let listener = listener.set_nonblocking(true).and_then(|()| listener.try_into()).map_err(cannot_listen)?;
        let (mut first_signal, mut signals) = (StopSignals::catch()?, StopSignals::catch()?);
        let (device, context, batch) = (model.device(), model.context_size(), model.max_batch());
        terminal::note(format_args!("{name} on {device}: a context of {context}, a batch of {batch}, and {memory}"));
        terminal::note(format_args!("listening on http://{address}"));
        let api = Api::new(model.service.clone(), name.into(), defaults);
        let second_signal = async {
            signals.next().await;
            terminal::note(format_args!("finishing any running requests; another signal drops them"));
            signals.next().await;
        };
        tokio::select! {
            () = ternion_server::serve(listener, api, access, first_signal.next()) => Ok(()),
            () = second_signal => Err(Failure::Failed("stopped before the running requests were finished".into())),
        }
    })
}

impl Args {
    /// The key is checked here, since the parser's message would repeat it.
    fn access(&self) -> Outcome<Access> {
        // A key that was read from a file may end in a newline.
        let api_key = self.api_key.as_ref().map(|key| key.trim().to_owned());
        if api_key.as_ref().is_some_and(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic())) {
            let problem = "the API key (--api-key or TERNION_API_KEY) must be visible ASCII characters, at least one";
            return Err(Failure::Usage(problem.into()));
        }
        Ok(Access { api_key, origins: self.allow_origin.clone() })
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
