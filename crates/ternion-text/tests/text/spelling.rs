//! The bytes of single tokens.

use ternion_text::Tokenizer;

use crate::fixture::{EOT, byte_level, bytes, sentencepiece};

#[test]
fn tokens_spell_their_text_byte_for_byte() {
    for (tokenizer, first_space) in [(byte_level(), ""), (sentencepiece(), " ")] {
        for byte in 0..=255 {
            assert_eq!(tokenizer.token_bytes(byte.into()).unwrap(), [byte]);
        }
        let text = "hi hi €€\u{fffd}\n";
        let tokens = tokenizer.encode_rendered(text).unwrap();
        let spelled: Vec<u8> = tokens.into_iter().flat_map(|token| tokenizer.token_bytes(token).unwrap()).collect();
        assert_eq!(String::from_utf8(spelled).unwrap(), format!("{first_space}{text}"));
        assert_eq!([EOT, 9999].map(|token| tokenizer.token_bytes(token).unwrap()), [&b"<|eot|>"[..], b""]);
    }
}

#[test]
fn the_stand_in_reads_bytes_and_writes_every_token() {
    let tokenizer = Tokenizer::stand_in(1000).unwrap();
    assert_eq!(tokenizer.encode("né 300\n").unwrap(), bytes("né 300\n"));
    assert_eq!(tokenizer.decode(&[97, 256, 999]).unwrap(), "a256 999 ");
}
