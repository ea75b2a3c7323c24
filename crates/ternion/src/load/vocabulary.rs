//! Whether a draft model speaks the main model's language.

use ternion_models::Checkpoint;
use ternion_service::Prompter;
use ternion_text::Tokenizer;

use crate::{Error, Result};

/// Models of one family pad their vocabularies to different widths, and give reserved ids different names. A draft can
/// only be rejected for that, so one id in this many may differ.
const IDS_PER_DIFFERENCE: usize = 100;
/// Spelling out every token of a large vocabulary would slow loading, and tokenizers that differ do so all over.
const COMPARED_IDS: usize = 4096;

/// Refuses a draft model whose ids stand for other tokens than in `tokenizer`, which is the main model's.
pub fn check_shared(main: &Checkpoint, tokenizer: &Tokenizer, draft: &Checkpoint) -> Result<()> {
    let refuse = |difference: String| {
        Err(Error::invalid(format!(
            "the draft model has another vocabulary: {difference}; choose one with the same tokenizer, such as a \
             smaller model of the same family"
        )))
    };
    let [width, draft_width] = [main, draft].map(|checkpoint| checkpoint.config.vocab_size);
    if width.abs_diff(draft_width) > width / IDS_PER_DIFFERENCE {
        return refuse(format!("it has {draft_width} tokens, and the main model has {width}"));
    }
    let ids = (0..width.min(draft_width) as u32).step_by(width.div_ceil(COMPARED_IDS));
    let draft = open_prompter(draft)?;
    let [spellings, draft_spellings] = [tokenizer, draft.tokenizer()].map(|tokenizer| spell(tokenizer, ids.clone()));
    let pairs = ids.clone().zip(spellings?.into_iter().zip(draft_spellings?));
    // An id that only pads a vocabulary has no spelling.
    let mut differences = pairs.filter(|(_, (own, other))| own != other && !own.is_empty() && !other.is_empty());
    match differences.nth(ids.len() / IDS_PER_DIFFERENCE) {
        Some((id, (own, other))) => refuse(format!("its token {id} is {other:?}, and the main model's is {own:?}")),
        None => Ok(()),
    }
}

pub fn open_prompter(checkpoint: &Checkpoint) -> Result<Prompter> {
    Prompter::open(&checkpoint.text, checkpoint.generation.clone()).map_err(Error::service)
}

fn spell(tokenizer: &Tokenizer, ids: impl Iterator<Item = u32>) -> Result<Vec<String>> {
    let spelling = |id| tokenizer.token_bytes(id).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ids.map(spelling).collect::<Result<_, _>>().map_err(|error| Error::service(error.into()))
}
