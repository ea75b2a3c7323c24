//! From logits to tokens.

use ternion_plan::{FROM_SAMPLED, LogProb, Mask, NO_TOKEN, Penalize, PenaltyRow, Query, SamplingRow, Value};

use super::Selector;
use crate::features::THREADS;
use crate::launch::{Binding, Launch};
use crate::shader::View;
use crate::watchdog::Work;

/// From here on, a row has the largest workgroup that there is.
const LARGE_VOCABULARY: usize = 1 << 12;
/// The most that `sample.wgsl` makes over a row: a search each for top-k and top-p, and a few more.
const SAMPLE_PASSES: usize = 36;

impl Selector {
    fn over_logits(self, file: &'static str, logits: Value) -> Launch {
        self.launch(file, logits)
            .set("THREADS", if logits.width < LARGE_VOCABULARY { THREADS } else { self.features.wide_threads() })
            .set("NO_TOKEN", NO_TOKEN)
            .value("logits", logits)
            .word("width", logits.width)
    }

    pub(super) fn argmax(self, x: Value, out: Value) -> Launch {
        self.over_logits("argmax", x).value("out", out)
    }

    /// Unless it `draws` a token, it gives the filtered logits.
    pub(super) fn sample(self, logits: Value, settings: Value, out: Value, draws: bool) -> Launch {
        let launch = self.over_logits("sample", logits).set("SETTING_WORDS", SamplingRow::WORDS).set("draws", draws);
        let bytes = (SAMPLE_PASSES * logits.row_bytes()) as f64;
        let work = move |_, rows| Work { multiply_adds: 0.0, bytes: rows as f64 * bytes };
        launch.value("settings", settings).value("out", out).work(work)
    }

    pub(super) fn add_gumbel(self, x: Value, settings: Value, out: Value) -> Launch {
        let launch = self.launch("add_gumbel", x).set("SETTING_WORDS", SamplingRow::WORDS);
        launch.value("x", x).value("settings", settings).value("out", out).per_element(x.width)
    }

    pub(super) fn mask(self, Mask { logits, choices, masks }: Mask) -> Launch {
        let launch = self.launch("mask", logits).set("NO_MASK", Mask::NONE).value("logits", logits);
        launch.value("choices", choices).whole("masks", masks).word("words", masks.width).per_element(logits.width)
    }

    pub(super) fn log_prob(self, it: LogProb) -> Launch {
        self.over_logits("log_prob", it.logits)
            .set("QUERY_WORDS", Query::WORDS)
            .set("FROM_SAMPLED", FROM_SAMPLED)
            .value("queries", it.queries)
            .whole("sampled", it.sampled)
            .value("top_tokens", it.top_tokens)
            .value("out", it.out)
            .word("places", it.top_tokens.width)
    }

    pub(super) fn penalize(self, it: Penalize) -> Launch {
        self.launch("penalize", it.logits)
            .set("PENALTY_WORDS", PenaltyRow::WORDS)
            .set("NONE_PENDING", PenaltyRow::NONE_PENDING)
            .value("logits", it.logits)
            .value("penalties", it.penalties)
            .bind("records", View::Array("vec4u"), Binding::Whole(it.records))
            .whole("sampled", it.sampled)
            .word("width", it.logits.width)
    }
}
