//! Stop strings, wherever the pieces are cut.

use ternion_text::StopStrings;

#[test]
fn the_text_ends_before_the_first_stop_string_to_end_however_it_is_cut() {
    for (text, stops, expected, stopped) in [
        ("one €uro two", &["€u"][..], "one ", true),
        ("aaab", &["aab"], "a", true),
        ("abc", &["abc", "b"], "a", true),
        ("xabc", &["bc", "abc"], "x", true),
        ("stop", &["stop"], "", true),
        ("a sto sté st", &["stop"], "a sto sté st", false),
        ("free", &[], "free", false),
    ] {
        let characters: Vec<char> = text.chars().collect();
        for cuts in 0..1u32 << characters.len() {
            let mut matcher = StopStrings::new(stops.iter().map(|&stop| stop.into()).collect());
            let (mut piece, mut shown) = (String::new(), String::new());
            let found = characters.iter().enumerate().any(|(at, &character)| {
                piece.push(character);
                if cuts >> at & 1 == 0 && at + 1 < characters.len() {
                    return false;
                }
                let (released, found) = matcher.push(&std::mem::take(&mut piece));
                shown += &released;
                found
                    .inspect(|stop| assert!(text.starts_with(&format!("{shown}{stop}")) && stops.contains(&&**stop)))
                    .is_some()
            });
            assert_eq!((shown + &matcher.finish(), found), (expected.into(), stopped), "{text} cut by {cuts:b}");
        }
    }
}

#[test]
fn only_what_may_begin_a_stop_string_is_held_back() {
    let mut matcher = StopStrings::new(vec!["stop".into()]);
    assert_eq!(["a st", "o", "ne"].map(|piece| matcher.push(piece).0), ["a ", "", "stone"]);
}
