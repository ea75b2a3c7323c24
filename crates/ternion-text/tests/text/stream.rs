//! Decoding a token at a time.

use ternion_text::{TextStream, Tokenizer};

use crate::fixture::{BOS, EOT, byte_level, bytes, sentencepiece};

/// What each push gives, and then what `finish` does.
fn pieces(tokenizer: &Tokenizer, prompt: &[u32], ids: &[u32]) -> Vec<String> {
    let mut stream = TextStream::new(prompt);
    let mut pieces: Vec<_> = ids.iter().map(|&id| stream.push(tokenizer, id).unwrap()).collect();
    pieces.push(stream.finish(tokenizer).unwrap());
    pieces
}

#[test]
fn a_character_comes_out_whole_with_its_last_byte() {
    let tokenizer = byte_level();
    assert_eq!(pieces(&tokenizer, &[], &bytes("a🦊")), ["a", "", "", "", "🦊", ""]);
    assert_eq!(pieces(&tokenizer, &[], &[0xe2, EOT, 0x82, 9999, 261, 0x82]), ["", "", "", "", "€", "", "\u{fffd}"]);
}

#[test]
fn a_prompt_keeps_the_leading_space_and_is_not_repeated() {
    let tokenizer = sentencepiece();
    let word = tokenizer.token_id("▁hi").unwrap();
    assert_eq!(pieces(&tokenizer, &[], &[word, word]), ["hi", " hi", ""]);
    assert_eq!(pieces(&tokenizer, &[BOS, word, EOT], &[word]), [" hi", ""]);
    assert_eq!(pieces(&tokenizer, &[BOS, word], &[]), [""]);
    for tokenizer in [tokenizer, byte_level()] {
        for prompt in ["hi €€", "hi \u{fffd}"] {
            assert_eq!(pieces(&tokenizer, &tokenizer.encode(prompt).unwrap(), &bytes("é")).concat(), "é");
        }
    }
}

#[test]
fn the_pieces_of_any_sequence_add_up_to_its_text() {
    let mut state = 1u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    // Whole characters, their stray bytes, and every other token, with some that do not exist.
    let mut parts: Vec<Vec<u32>> = ["€", "🦊", "é", " ", "\u{fffd}"].map(bytes).into();
    parts.extend(parts.concat().into_iter().chain(BOS..BOS + 14).map(|id| vec![id]));
    for tokenizer in [byte_level(), sentencepiece()] {
        for _ in 0..3000 {
            let ids: Vec<u32> = (0..below(16)).flat_map(|_| parts[below(parts.len())].clone()).collect();
            assert_eq!(pieces(&tokenizer, &[], &ids).concat(), tokenizer.decode(&ids).unwrap(), "{ids:?}");
        }
    }
}

#[test]
fn text_flows_even_if_no_token_ends_a_character() {
    let ids = [vec![0xe2], [0x82, 261].repeat(1000)].concat();
    assert_eq!(pieces(&byte_level(), &[], &ids).iter().filter(|piece| *piece == "€").count(), 1000);
}
