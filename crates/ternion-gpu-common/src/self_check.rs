//! The check of a GPU's kernels on its first use. One that fails gives way to a plainer kernel, or to its op's fallback.

use std::collections::HashSet;

use ternion_plan::verify::{self, Case, Fault};
use ternion_plan::{Backend, DeviceInfo, Error, Op, Result};

use crate::{Compiling, DiskCache, Key};

/// What `plan` and [`Rejections`] call the kernels of one op: each of `parts` once, joined by `+`.
pub fn joined_name<'a>(parts: impl Iterator<Item = &'a str>) -> String {
    let mut seen = HashSet::new();
    parts.filter(|&part| seen.insert(part)).collect::<Vec<_>>().join("+")
}

/// The kernels that gave a wrong answer, or none: each after the name of its op.
#[derive(Default)]
pub struct Rejections(Vec<(String, String)>);

impl Rejections {
    /// Whether `kernel`, whose parts are joined by `+`, has all the parts of a rejected one and so shares its fault.
    pub fn cover(&self, op: &Op, kernel: &str) -> bool {
        let has = |part: &str| kernel.split('+').any(|own| own == part);
        self.0.iter().any(|(name, rejected)| name == op.name() && rejected.split('+').all(has))
    }
}

#[derive(PartialEq)]
enum Verdict {
    Lasting,
    /// Some kernel could not be run, perhaps only for want of memory or disk space.
    ForNow,
}

/// A back end that offers no kernel which its [`Rejections`] cover.
pub trait SelfChecking: Backend + Compiling + Sized {
    /// What it must not offer.
    fn rejections(&mut self) -> &mut Rejections;

    /// All the code that `cases` would run.
    fn code_for(&self, cases: &[Case]) -> String;

    /// Makes [`Backend::peak_memory`] start afresh.
    fn forget_peak_memory(&mut self);

    /// Holds each kind of kernel to the reference on a small case, or recalls having done so. It is an error, and is
    /// not remembered, if a basic op is left with no kernel.
    fn self_check(&mut self, cache: &DiskCache) -> Result<()> {
        let cases = Vec::from_iter(verify::quick_table().into_iter().chain(verify::quick_shortcuts()));
        let device = format!("self-check {} {:?}", self.info().name, self.details());
        let key = Key::new(&self.code_for(&cases), &[device], env!("CARGO_PKG_VERSION"));
        // An entry has a line for each rejection: the op, a space, and the kernel.
        if let Some(entry) = cache.get(key) {
            let entry = String::from_utf8_lossy(&entry);
            let lines = entry.lines().filter_map(|line| line.split_once(' '));
            self.rejections().0 = lines.map(|(op, kernel)| (op.into(), kernel.into())).collect();
        } else {
            // A stand-in must not pass in the name of a kernel that may compile next time.
            let were_errors = std::mem::replace(&mut self.compile_failures().are_errors, true);
            let verdict = reject_failures(self, &cases);
            self.compile_failures().are_errors = were_errors;
            if verdict? == Verdict::Lasting {
                let lines: Vec<_> = self.rejections().0.iter().map(|(op, kernel)| format!("{op} {kernel}")).collect();
                cache.put(key, lines.join("\n").as_bytes());
            }
        }
        let request = request_for_report(self.info());
        for (op, kernel) in &self.rejections().0 {
            tracing::warn!(
                "the kernel {kernel} failed its self-check on this GPU, so {op} takes a slower path; {request}"
            );
        }
        self.forget_peak_memory();
        Ok(())
    }
}

fn reject_failures(backend: &mut impl SelfChecking, cases: &[Case]) -> Result<Verdict> {
    tracing::warn!("checking the kernels against the reference, since this GPU is used for the first time");
    // On all cores. A kernel that does not compile fails again below, where its case is known.
    if let Err(why) = backend.anticipate(&Vec::from_iter(cases.iter().map(|case| (&case.op, case.class())))) {
        tracing::info!("{why}");
    }
    let mut verdict = Verdict::Lasting;
    for case in cases {
        while let Some(kernel) = case.kernel(backend) {
            let Err(why) = verify::check_kernel(backend, case) else { break };
            match why {
                Fault::Wrong(_) => {}
                Fault::NotRun(_) => verdict = Verdict::ForNow,
            }
            let op = case.op.name();
            tracing::info!("{kernel} fails {op} ({}): {why}", case.label);
            backend.rejections().0.push((op.into(), kernel.clone()));
            if !case.op.is_fused() && backend.kernel(&case.op, case.class()).is_none() {
                let kind = backend.info().kind;
                let request = request_for_report(backend.info());
                return Err(Error::Device(format!(
                    "{kind}: the kernel {kernel} failed its self-check ({why}), and {op} has no fallback; use \
                     --device cpu, and {request}"
                )));
            }
        }
    }
    Ok(verdict)
}

fn request_for_report(DeviceInfo { kind, ordinal, .. }: &DeviceInfo) -> String {
    format!("please report it, with the file that `ternion verify --report --device {kind}:{ordinal}` writes")
}
