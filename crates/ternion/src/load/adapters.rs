//! The adapters that a model is loaded with.

use std::path::Path;

use ternion_formats::Weights;
use ternion_formats::adapter::Adapter;
use ternion_models::ModelConfig;

use crate::download::CHECKS;
use crate::{Error, ModelBuilder, Result};

/// One that has been asked for.
#[derive(Clone)]
pub(crate) struct GivenAdapter {
    /// What requests choose it by. With none, all of them get it.
    pub name: Option<String>,
    /// A path, or a hub name until it has been located.
    pub place: String,
}

impl ModelBuilder {
    /// Downloads the adapters if need be, and gives each its absolute path.
    pub(crate) fn locate_adapters(&mut self) -> Result<()> {
        let names = self.adapter_names();
        if let Some((_, name)) = names.iter().enumerate().find(|(at, it)| it.is_empty() || names[..*at].contains(it)) {
            return Err(Error::invalid(format!("each adapter needs a name of its own, and `{name}` is not one")));
        }
        for GivenAdapter { place, .. } in &mut self.adapters {
            let path = ternion_hub::locate_adapter(CHECKS, place, &mut self.reporter).map_err(Error::model)?;
            *place = std::path::absolute(path).map_err(Error::model)?.to_string_lossy().into();
        }
        Ok(())
    }

    /// Those that requests may choose, in the order of their numbers.
    pub(crate) fn adapter_names(&self) -> Vec<String> {
        self.adapters.iter().filter_map(|adapter| adapter.name.clone()).collect()
    }
}

/// Each of `adapters`, which have been located, with its number if it has a name.
pub(super) fn open<'a>(
    adapters: &[GivenAdapter],
    config: &ModelConfig,
    weights: &'a dyn Weights,
) -> Result<Vec<(Adapter<'a>, Option<usize>)>> {
    let mut numbers = 1..;
    let open = |GivenAdapter { name, place }: &GivenAdapter| {
        let adapter = config.open_adapter(weights, Path::new(place));
        let adapter = adapter.map_err(|why| Error::model(format_args!("cannot apply the LoRA adapter: {why}")))?;
        Ok((adapter, name.as_ref().and_then(|_| numbers.next())))
    };
    adapters.iter().map(open).collect()
}
