//! `ternion pull`, `ternion list` and `ternion rm`

use std::io::Write;

use indicatif::DecimalBytes;
use serde_json::json;
use ternion_hub::{Cached, Foreign, Purpose};

use super::{Outcome, terminal};
use crate::download::{CHECKS, DRAFT_CHECKS, Reporter};

#[derive(clap::Args)]
pub struct PullArgs {
    /// A hub name: owner/name, with an optional @revision and, for GGUF, a quantization such as :Q4_K_M
    model: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct RemoveArgs {
    /// owner/name for all of a model's files, or with @revision or :QUANT for only those
    model: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn pull(args: PullArgs, out: &mut impl Write) -> Outcome {
    let reporter = &mut Reporter::to(terminal::download_bars());
    let path = ternion_hub::locate(Purpose::Pull, DRAFT_CHECKS, &args.model, reporter)?;
    Ok(match args.json {
        true => writeln!(out, "{}", json!({"name": args.model, "path": path.to_string_lossy()})),
        false => writeln!(out, "{}", path.display()),
    }?)
}

pub fn list(args: ListArgs, out: &mut impl Write) -> Outcome {
    let (cache, models) = ternion_hub::list_cache(DRAFT_CHECKS)?;
    let foreign = ternion_hub::list_foreign();
    if args.json {
        let entry = |Cached { name, bytes, place, is_damaged }: &Cached| {
            let (commit, path) = place.as_ref().map(|(commit, path)| (commit, path.to_string_lossy())).unzip();
            let complete = place.is_some() && !is_damaged;
            json!({"name": name, "bytes": bytes, "complete": complete, "commit": commit, "path": path})
        };
        let foreign_entry = |Foreign { name, bytes, path, owner, .. }: &Foreign| {
            let (path, owner) = (path.to_string_lossy(), owner.to_string());
            json!({"name": name, "bytes": bytes, "complete": true, "commit": null, "path": path, "owner": owner})
        };
        let models = Vec::from_iter(models.iter().map(entry).chain(foreign.iter().map(foreign_entry)));
        return Ok(writeln!(out, "{}", json!({"cache": cache.to_string_lossy(), "models": models}))?);
    }
    if models.is_empty() && foreign.is_empty() {
        terminal::note(format_args!("{} has no models; `ternion pull owner/name` fetches one", cache.display()));
    }
    let width = models
        .iter()
        .map(|it| &it.name)
        .chain(foreign.iter().map(|it| &it.name))
        .map(|name| name.chars().count())
        .max()
        .unwrap_or(0);
    for Cached { name, bytes, place, is_damaged } in &models {
        let state = match place {
            None => "unfinished".into(),
            Some(_) if *is_damaged => format!("damaged; `ternion pull {name}` repairs it"),
            Some((commit, _)) => format!("{commit:.7}"),
        };
        writeln!(out, "{name:width$}  {:>9}  {state}", DecimalBytes(*bytes).to_string())?;
    }
    for Foreign { name, bytes, owner, .. } in &foreign {
        writeln!(out, "{name:width$}  {:>9}  {owner}", DecimalBytes(*bytes).to_string())?;
    }
    Ok(())
}

pub fn remove(args: RemoveArgs, out: &mut impl Write) -> Outcome {
    let freed = ternion_hub::remove_from_cache(CHECKS, &args.model)?;
    Ok(match args.json {
        true => writeln!(out, "{}", json!({"name": args.model, "freed_bytes": freed})),
        false => writeln!(out, "removed {}, which freed {}", args.model, DecimalBytes(freed)),
    }?)
}
