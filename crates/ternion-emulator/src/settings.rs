//! What the environment asks of the emulator.

use std::sync::LazyLock;

use crate::process::stop;
use crate::target::{TARGETS, Target};

pub struct Settings {
    pub target: &'static Target,
    pub compute_units: u32,
    pub seed: u64,
    pub count: bool,
    pub trace: bool,
    execute: bool,
    skipped: Vec<String>,
}

pub static SETTINGS: LazyLock<Settings> =
    LazyLock::new(|| Settings::read(|name| std::env::var(name).ok()).unwrap_or_else(|reason| stop(reason)));

impl Settings {
    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let name = variable("TERNION_EMULATOR_TARGET").unwrap_or(TARGETS[0].name.into());
        let Some(target) = TARGETS.iter().find(|target| target.name == name) else {
            return Err(format!("TERNION_EMULATOR_TARGET is {name}, not one of {:?}", TARGETS.map(|known| known.name)));
        };
        let switch = |name, default| match variable(name).as_deref() {
            None => Ok(default),
            Some(digit @ ("0" | "1")) => Ok(digit == "1"),
            Some(other) => Err(format!("{name} is {other}, not 0 or 1")),
        };
        let number = |name| {
            let parse = |text: String| text.parse::<u64>().map_err(|_| format!("{name} is {text}, not a whole number"));
            variable(name).map(parse).transpose()
        };
        let compute_units = match number("TERNION_EMULATOR_COMPUTE_UNITS")?.unwrap_or(8) {
            units @ 2..=512 if units % 2 == 0 => units as u32,
            units => {
                return Err(format!("TERNION_EMULATOR_COMPUTE_UNITS is {units}, not an even number from 2 to 512"));
            }
        };
        let execute = switch("TERNION_EMULATOR_EXECUTE", true)?;
        let seed = number("TERNION_EMULATOR_SEED")?.unwrap_or(0);
        let count = switch("TERNION_EMULATOR_COUNT", false)?;
        let trace = switch("TERNION_EMULATOR_TRACE", false)?;
        let skipped = variable("TERNION_EMULATOR_SKIP").unwrap_or_default().split(',').map(String::from).collect();
        Ok(Self { target, compute_units, seed, count, trace, execute, skipped })
    }

    /// Whether one of the application's kernels is executed.
    pub fn executes(&self, kernel: &str) -> bool {
        self.execute && !self.skipped.iter().any(|name| name == kernel)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, String> {
        Settings::read(|asked| (asked == format!("TERNION_EMULATOR_{name}")).then(|| value.into()))
    }

    #[test]
    fn kernels_are_skipped_by_their_whole_name() {
        let settings = with("SKIP", "gemm,rope").unwrap();
        assert_eq!(["gemm", "rope", "gemm_tiled"].map(|name| settings.executes(name)), [false, false, true]);
        assert!(!with("EXECUTE", "0").unwrap().executes("gemm"));
    }

    #[test]
    fn bad_settings_are_refused() {
        assert!(with("TARGET", "gfx9000").err().unwrap().contains("not one of"));
        assert!(with("EXECUTE", "no").is_err());
        assert!(with("SEED", "-1").is_err());
        assert!(with("COMPUTE_UNITS", "7").is_err());
    }
}
