//! Ollama's store.
//!
//! ```text
//! manifests/HOST/NAMESPACE/MODEL/TAG   lists the model's layers: its GGUF file, its system prompt, its settings
//! blobs/sha256-DIGEST                  a layer
//! ```

use std::path::{Path, PathBuf};

use ternion_formats::json::Object;
use ternion_formats::{GenerationDefaults, Result, file};

use super::{Foreign, Owner};
use crate::cache;

/// Where its service keeps them on Linux.
const SYSTEM_STORE: &str = "/usr/share/ollama/.ollama/models";

/// The layers that go with the weights.
#[derive(Clone, Debug, Default)]
pub struct Modelfile {
    pub adapters: Vec<PathBuf>,
    pub mmproj: Option<PathBuf>,
    system: Option<PathBuf>,
    parameters: Option<PathBuf>,
}

pub fn list(named_store: Option<PathBuf>, home: Option<&Path>) -> Vec<Foreign> {
    let usual = home.map(|home| home.join(".ollama/models")).into_iter().chain([SYSTEM_STORE.into()]);
    let mut found: Vec<Foreign> = Vec::new();
    for store in named_store.map_or_else(|| usual.collect(), |store| vec![store]) {
        for (manifest, _) in cache::sizes(&store.join("manifests"), 4) {
            let model = read(&store, &manifest).filter(|new| found.iter().all(|earlier| earlier.name != new.name));
            found.extend(model);
        }
    }
    found
}

/// `None` for a model that has no GGUF file here, such as one that runs in Ollama's cloud.
fn read(store: &Path, manifest: &str) -> Option<Foreign> {
    let [host, namespace, model, tag] = Vec::from_iter(manifest.split('/'))[..] else { return None };
    let stem = match (host, namespace) {
        ("registry.ollama.ai", "library") => model.to_owned(),
        ("registry.ollama.ai", _) => format!("{namespace}/{model}"),
        _ => format!("{host}/{namespace}/{model}"),
    };
    let json = Object::read(&store.join("manifests").join(manifest)).ok()?;
    let layers = json.get("layers")?.as_array()?;
    let blobs = |kind: &str| {
        let kind = format!("application/vnd.ollama.image.{kind}");
        layers.iter().filter(move |layer| layer["mediaType"] == kind).filter_map(|layer| {
            let digest = layer["digest"].as_str()?.strip_prefix("sha256:").filter(|it| crate::name::is_commit(it))?;
            Some(store.join(format!("blobs/sha256-{digest}")))
        })
    };
    let blob = |kind: &str| blobs(kind).next();
    let path = blob("model").filter(|path| path.is_file())?;
    Some(Foreign {
        name: format!("{stem}:{tag}"),
        aliases: Vec::from_iter((tag == "latest").then_some(stem)),
        owner: Owner::Ollama,
        bytes: file::len(&path),
        path,
        modelfile: Modelfile {
            adapters: blobs("adapter").collect(),
            mmproj: blob("projector"),
            system: blob("system"),
            parameters: blob("params"),
        },
    })
}

impl Modelfile {
    pub fn apply_to(&self, defaults: &mut GenerationDefaults) -> Result<()> {
        defaults.system =
            self.system.as_deref().map(file::read_text).transpose()?.filter(|text| !text.trim().is_empty());
        let Some(parameters) = self.parameters.as_deref().map(Object::read).transpose()? else { return Ok(()) };
        for (key, range, setting) in [
            ("temperature", 0.0..=100.0, &mut defaults.temperature),
            ("top_p", 0.0..=1.0, &mut defaults.top_p),
            ("min_p", 0.0..=1.0, &mut defaults.min_p),
            ("repeat_penalty", 0.01..=100.0, &mut defaults.repetition_penalty),
        ] {
            *setting = parameters.number(key, range)?.map_or(*setting, |number| number as f32);
        }
        defaults.top_k =
            parameters.number("top_k", -1.0..=u32::MAX.into())?.map_or(defaults.top_k, |count| count as u32);
        let stops = parameters.strings("stop")?.into_iter().flatten();
        defaults.stops = stops.filter(|stop| !stop.is_empty()).map(Into::into).collect();
        Ok(())
    }
}
