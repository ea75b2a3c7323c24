//! Which revision and which files a hub name means, and when the cache's copy will do.

use std::path::PathBuf;

use ternion_formats::write;

use crate::cache::Cache;
use crate::client::{Client, Listing};
use crate::integrity::State;
use crate::inventory::Stored;
use crate::name::Name;
use crate::snapshot::{ABSENT, Snapshot};
use crate::{Checks, Error, Progress, Purpose, Result, Settings, inventory, quants};

pub fn fetch(
    name: Name,
    purpose: Purpose,
    checks: Checks,
    settings: &Settings,
    progress: &mut dyn Progress,
) -> Result<PathBuf> {
    let cache = Cache::new(&settings.cache, name.model);
    let cached = inventory::find(&cache, name);
    let damage = Vec::from_iter(cached.iter().flat_map(Stored::damage));
    let ruin = damage.iter().find(|&&(_, state)| state == State::Broken || purpose == Purpose::Pull);
    let path = match ruin {
        Some((file, _)) if settings.offline => {
            let remedy = format!("run `ternion pull {name}` without HF_HUB_OFFLINE to fetch it again");
            return Err(Error::damaged(file, format_args!("the cached file is truncated or damaged; {remedy}")));
        }
        Some(_) => refresh(name, purpose, checks, settings, &cache, None, progress)?,
        None => refresh(name, purpose, checks, settings, &cache, cached.as_ref().map(|it| it.path.clone()), progress)?,
    };
    let is_in_use = purpose != Purpose::Pull && cached.as_ref().is_some_and(|cached| cached.path == path);
    for (file, _) in damage.iter().filter(|&&(_, state)| is_in_use && state == State::Changed) {
        tracing::warn!("{} differs from the hub's; `ternion pull {name}` restores it", file.display());
    }
    Ok(path)
}

/// Asks the hub if need be. `cached` is a copy that can be loaded.
fn refresh(
    name: Name,
    purpose: Purpose,
    checks: Checks,
    settings: &Settings,
    cache: &Cache,
    cached: Option<PathBuf>,
    progress: &mut dyn Progress,
) -> Result<PathBuf> {
    if settings.offline {
        // A cache that cannot be read is not one that lacks the model.
        cache.folder().try_exists().map_err(Error::io(&settings.cache))?;
        return cached.ok_or_else(|| {
            let root = settings.cache.display();
            let instead = inventory::offer(cache, checks);
            let reason = format!("HF_HUB_OFFLINE is set, but {root} has no complete copy of it{instead}");
            Error::NotFound { model: name.to_string(), reason }
        });
    }
    let spare = cached.filter(|path| purpose.can_make_do_with(checks, path));
    if let Some(path) = spare.as_ref().filter(|_| name.pinned().is_some()) {
        return Ok(path.clone());
    }
    let connection = settings.connection.as_ref().map_err(|why| Error::Environment(why.clone()))?;
    let client = Client::new(connection, name, spare.is_some());
    match (update(name, purpose, checks, &client, cache, progress), spare) {
        // It was not looked for as a folder.
        (Err(Error::NotFound { reason, .. }), _) if purpose == Purpose::Pull => {
            Err(Error::Name(format!("cannot pull {name}: {reason}")))
        }
        // That one of several choices is cached does not make it the one that was meant.
        (Err(error @ Error::Name(_)), _) if name.quant.is_none() => Err(error),
        (Err(error @ Error::File(ternion_formats::Error::Adapter(_))), _) => Err(error),
        (Err(error), Some(path)) => {
            tracing::warn!("using the cached copy of {name}, which could not be checked or updated");
            tracing::debug!("{error}");
            Ok(path)
        }
        (result, _) => result,
    }
}

/// Brings the cache up to the hub.
fn update(
    name: Name,
    purpose: Purpose,
    checks: Checks,
    client: &Client,
    cache: &Cache,
    progress: &mut dyn Progress,
) -> Result<PathBuf> {
    let snapshot = |commit| Snapshot { client, cache, purpose, checks, commit };
    let gguf = |Listing { commit, files }, progress: &mut dyn Progress| {
        let choices = quants::choices(files.iter().cloned());
        let heads = quants::heads(files.iter().cloned(), &choices);
        let snapshot = snapshot(commit);
        if purpose == Purpose::Convert {
            return Err(Error::File(write::refuse_gguf(name.to_string().as_ref())));
        }
        let parts = &choose(name, &choices, &heads)?.files;
        let path = snapshot.fill_with_gguf(parts, progress)?;
        let head = quants::draft_head(files.iter().cloned(), &parts[0]).filter(|_| purpose.wants_draft_head());
        // One that is here already serves, whichever of its kind it is.
        let cached = crate::find_mmproj(&path)
            .and_then(|it| Some(it.strip_prefix(cache.snapshot(&snapshot.commit)).ok()?.to_str()?.into()));
        let mmproj = cached.or_else(|| quants::mmproj(files, &parts[0])).filter(|_| purpose.wants_mmproj());
        // The model is of use without either.
        if head.is_some() || mmproj.is_some() {
            cache.set_commit(name.revision_or_main(), &snapshot.commit)?;
        }
        let unless_optional = |what, fetched| match fetched {
            Some(Err(error)) if purpose == Purpose::Pull => Err(error),
            Some(Err(error)) => {
                tracing::warn!("the {what} was not fetched: {error}");
                Ok(())
            }
            Some(Ok(())) | None => Ok(()),
        };
        unless_optional("draft head", head.map(|head| snapshot.fill_with_draft_head(&head, &path, progress)))?;
        unless_optional("vision tower", mmproj.map(|mmproj| snapshot.fill_with_mmproj(&mmproj, progress)))?;
        Ok((path, snapshot.commit))
    };
    let (path, commit) = if name.quant.is_some() {
        gguf(client.list()?, progress)?
    } else {
        // Safetensors need no listing, which not every mirror gives.
        let snapshot = snapshot(client.commit()?);
        match snapshot.lack_of_safetensors()? {
            None => (snapshot.fill_with_safetensors(progress)?, snapshot.commit),
            Some(lack) => match client.list() {
                Ok(listing) if listing.files.iter().any(|(path, _)| is_gguf(path)) => gguf(listing, progress)?,
                Ok(_) => {
                    snapshot.refuse_lone_adapter(progress)?;
                    return Err(client.error(lack, format_args!("{ABSENT}, and no GGUF file either")));
                }
                Err(Error::NotFound { reason, .. }) => {
                    snapshot.refuse_lone_adapter(progress)?;
                    return Err(client.error(lack, format_args!("{ABSENT}; asked for GGUF files, {reason}")));
                }
                Err(error) => return Err(error),
            },
        }
    };
    // Last, so that an interrupted update leaves the previous revision in use.
    cache.set_commit(name.revision_or_main(), &commit)?;
    Ok(path)
}

pub fn is_gguf(path: &str) -> bool {
    path.to_lowercase().ends_with(".gguf")
}

fn choose<'a>(name: Name, choices: &'a [quants::Choice], heads: &'a [quants::Choice]) -> Result<&'a quants::Choice> {
    let model = Name { quant: None, ..name };
    let menu = |choices| quants::menu(choices, |choice| Name { quant: Some(&choice.tag), ..name }.to_string());
    let picked = quants::pick(choices, name.quant).or_else(|| quants::pick(heads, Some(name.quant?)));
    let problem = match (picked, name.quant) {
        (Some(choice), _) if choice.is_whole => return Ok(choice),
        (Some(choice), _) => return Err(Error::Name(format!("{model} lacks some parts of {}", choice.tag))),
        (None, _) if choices.is_empty() && !heads.is_empty() => {
            let menu = menu(heads);
            return Err(Error::Name(format!("{model} has only draft heads; give --draft-model one of these:{menu}")));
        }
        (None, Some(quant)) if choices.is_empty() => {
            return Err(Error::Name(format!("{model} has no GGUF models; leave out `:{quant}`")));
        }
        (None, None) if choices.is_empty() => return Err(Error::Name(format!("no GGUF file of {model} is a model"))),
        (None, None) => "several GGUF models".into(),
        (None, Some(quant)) if choices.iter().any(|choice| choice.answers_to(quant)) => format!("several in {quant}"),
        (None, Some(quant)) => format!("no {quant}"),
    };
    Err(Error::Name(format!("{model} has {problem}; name one of these:{}", menu(choices))))
}
