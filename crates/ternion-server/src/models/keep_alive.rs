//! How long a model stays loaded after its last request.

use std::str::FromStr;
use std::time::Duration;

use jiff::SignedDuration;

/// Its time, or `None` for as long as no other model needs the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeepAlive(pub Option<Duration>);

impl KeepAlive {
    /// Ollama's too.
    pub const USUAL: Self = Self(Some(Duration::from_secs(300)));
    /// It never expires.
    pub const FOREVER: Self = Self(None);
    /// It expires with its last request.
    pub const NOT_AT_ALL: Self = Self(Some(Duration::ZERO));

    /// A negative time, or one of over a century, is for ever.
    pub(crate) fn of_seconds(seconds: f64) -> Self {
        Self((0.0..4e9).contains(&seconds).then(|| Duration::from_secs_f64(seconds)))
    }
}

impl FromStr for KeepAlive {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let seconds = text.parse().ok().filter(|seconds: &f64| seconds.is_finite());
        let seconds = seconds.or_else(|| Some(text.parse::<SignedDuration>().ok()?.as_secs_f64()));
        seconds.map(Self::of_seconds).ok_or("give seconds, or a time such as 10m or 1h30m; a negative one is for ever")
    }
}

#[test]
fn times_are_read_as_ollama_reads_them() {
    let cases = [
        ("0", Some(0)),
        ("90", Some(90)),
        ("5m", Some(300)),
        ("1h30m", Some(5400)),
        ("1.5h", Some(5400)),
        ("0s", Some(0)),
    ];
    for (text, seconds) in cases.into_iter().chain(["-1", "-1m", "-5s", "1e30"].map(|text| (text, None))) {
        assert_eq!(text.parse(), Ok(KeepAlive(seconds.map(Duration::from_secs))), "{text}");
    }
    assert!(["", "soon", "NaN", "5x"].iter().all(|text| text.parse::<KeepAlive>().is_err()));
}
