//! Readies a template's text for MiniJinja's compiler, which has no limits of its own on size or depth.

use minijinja::machinery::{Token, tokenize};

use super::dialect::{failure, syntax};
use super::lists;
use super::nesting::Nesting;
use crate::{Error, Result};

const MAX_BYTES: usize = 1 << 20;
/// The compiler recurses once for each operator of a chain, and for each `elif`.
const MAX_TOKENS_IN_A_TAG: usize = 1_000;
const MAX_ELIFS: usize = 1_000;
/// The compiler works out a product of constants, however large. It does not see through this factor.
const UNFOLDED_PRODUCT: &str = "* (1 if true) *";

pub fn prepare(source: &str) -> Result<String> {
    if source.len() > MAX_BYTES {
        return Err(Error::Template(format!("it is larger than {} MiB", MAX_BYTES >> 20)));
    }
    // Jinja reads every line ending as `\n`.
    let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    if source.trim().is_empty() {
        return Err(Error::Template("it is empty".into()));
    }
    let source = lists::assign_changes(source)?;

    let (mut prepared, mut copied) = (String::with_capacity(source.len()), 0);
    let (mut previous, mut tokens_in_tag, mut elifs) = (Token::BlockEnd, 0, 0);
    let mut nesting = Nesting::default();
    for token in tokenize(&source, false, syntax()) {
        let (token, span) = token.map_err(failure)?;
        let refuse = |problem: String| Err(Error::Template(format!("{problem} (line {})", span.start_line)));
        tokens_in_tag = if matches!(token, Token::BlockEnd | Token::VariableEnd) { 0 } else { tokens_in_tag + 1 };
        elifs += usize::from(matches!((&previous, &token), (Token::BlockStart, Token::Ident("elif"))));
        if let Some(block) = nesting.follow(&previous, &token) {
            return refuse(format!("`break` and `continue` are not supported inside `{block}`"));
        }
        let replacement = match (&previous, &token) {
            _ if tokens_in_tag > MAX_TOKENS_IN_A_TAG => {
                return refuse(format!("a tag has more than {MAX_TOKENS_IN_A_TAG} words and signs"));
            }
            _ if elifs > MAX_ELIFS => return refuse(format!("it has more than {MAX_ELIFS} `elif` tags")),
            (Token::BlockStart, Token::Ident(tag @ ("include" | "import" | "from" | "extends"))) => {
                return refuse(format!("it uses `{tag}`, but a template may not read other files"));
            }
            // This block only marks text for training.
            (Token::BlockStart, Token::Ident("generation")) => Some("with"),
            (Token::BlockStart, Token::Ident("endgeneration")) => Some("endwith"),
            // Here the star unpacks arguments.
            (Token::ParenOpen | Token::Comma, Token::Mul) => None,
            (_, Token::Mul) => Some(UNFOLDED_PRODUCT),
            _ => None,
        };
        if let Some(replacement) = replacement {
            prepared.extend([&source[copied..span.start_offset as usize], replacement]);
            copied = span.end_offset as usize;
        }
        previous = token;
    }
    Ok(prepared + &source[copied..])
}
