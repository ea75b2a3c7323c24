//! A kernel that does not compile gives way to a plainer one, or to its op's fallback.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use ternion_plan::{Error, Op, Result, RowClass};

/// The sources that a compiler has refused.
pub struct CompileFailures<Source> {
    sources: HashSet<Source>,
    /// Makes each failure an error, for a caller that is testing the kernels and wants no stand-in.
    pub are_errors: bool,
}

impl<Source> Default for CompileFailures<Source> {
    fn default() -> Self {
        Self { sources: HashSet::new(), are_errors: false }
    }
}

impl<Source: Eq + Hash> CompileFailures<Source> {
    /// Whether any of `sources` is among them.
    pub fn include_any<'a>(&'a self, mut sources: impl Iterator<Item = &'a Source>) -> bool {
        sources.any(|source| self.sources.contains(source))
    }
}

/// A back end that offers no kernel with a source among its [`CompileFailures`].
pub trait Compiling {
    /// What is compiled as one.
    type Source: Clone + Eq + Hash;

    /// What it must not offer.
    fn compile_failures(&mut self) -> &mut CompileFailures<Self::Source>;

    /// The name and the sources of the kernel that would run `op`, or `None` to decline it.
    fn choice(&self, op: &Op, class: RowClass) -> Option<(String, Vec<Self::Source>)>;

    /// Compiles those of `sources` that are new, and returns those that the compiler refuses, each with its reason.
    fn compile_sources(&mut self, sources: Vec<&Self::Source>) -> Result<HashMap<Self::Source, Error>>;

    /// Compiles a kernel for each of `ops`: the best that compiles. A fused op that is left with none is declined from
    /// then on. For a basic op that is an error, which has the compiler's message.
    fn compile_kernels(&mut self, ops: &[(&Op, RowClass)]) -> Result<()> {
        let mut pending = ops.to_vec();
        let mut replaced = HashSet::new();
        while !pending.is_empty() {
            let choices = pending.drain(..).filter_map(|(op, class)| Some((op, class, self.choice(op, class)?)));
            let choices = Vec::from_iter(choices);
            let refused = self.compile_sources(choices.iter().flat_map(|(.., (_, sources))| sources).collect())?;
            if let Some(why) = refused.values().next().filter(|_| self.compile_failures().are_errors) {
                return Err(why.clone());
            }
            refused.values().for_each(|why| tracing::info!("{why}"));
            self.compile_failures().sources.extend(refused.keys().cloned());
            for (op, class, (kernel, sources)) in choices {
                let Some(why) = sources.iter().find_map(|source| refused.get(source)) else { continue };
                if !op.is_fused() && self.choice(op, class).is_none() {
                    return Err(why.clone());
                }
                if replaced.insert((op.name(), kernel.clone())) {
                    let op = op.name();
                    tracing::warn!("the kernel {kernel} does not compile for this GPU, so {op} takes a slower path");
                }
                pending.push((op, class));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use ternion_plan::verify;

    use super::*;

    /// Every op has these kernels, best first.
    const KERNELS: [&str; 3] = ["newest", "tuned", "plain"];

    struct Pretend {
        /// How many of the kernels, from the best on, its compiler refuses.
        broken: usize,
        failures: CompileFailures<&'static str>,
    }

    impl Compiling for Pretend {
        type Source = &'static str;

        fn compile_failures(&mut self) -> &mut CompileFailures<&'static str> {
            &mut self.failures
        }

        fn choice(&self, _: &Op, _: RowClass) -> Option<(String, Vec<&'static str>)> {
            let kernel = KERNELS.into_iter().find(|kernel| !self.failures.include_any([kernel].into_iter()))?;
            Some((kernel.into(), vec!["shared", kernel]))
        }

        fn compile_sources(&mut self, sources: Vec<&&'static str>) -> Result<HashMap<&'static str, Error>> {
            let refused = sources.into_iter().filter(|source| KERNELS[..self.broken].contains(source));
            Ok(refused.map(|&source| (source, Error::Device(format!("cannot compile {source}")))).collect())
        }
    }

    #[test]
    fn an_op_takes_the_best_kernel_that_compiles() {
        let cases = verify::quick_table();
        let outcome = |is_fused: bool, broken, are_errors| {
            let op = &cases.iter().find(|case| case.op.is_fused() == is_fused).unwrap().op;
            let mut backend = Pretend { broken, failures: CompileFailures { are_errors, ..Default::default() } };
            match backend.compile_kernels(&[(op, RowClass::Many)]) {
                Ok(()) => backend.choice(op, RowClass::Many).map_or("declined".into(), |(kernel, _)| kernel),
                Err(why) => why.to_string(),
            }
        };
        assert_eq!([0, 1, 2, 3].map(|broken| outcome(true, broken, false)), ["newest", "tuned", "plain", "declined"]);
        assert_eq!([2, 3].map(|broken| outcome(false, broken, false)), ["plain", "cannot compile plain"]);
        assert_eq!([0, 1].map(|broken| outcome(true, broken, true)), ["newest", "cannot compile newest"]);
    }
}
