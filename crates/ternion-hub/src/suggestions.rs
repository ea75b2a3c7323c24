//! The downloaded models that a name may have been meant for.

const MOST: usize = 5;

/// The end of an error message that offers the best of the `known` names for `given`. It is empty if none is near.
pub fn offer(given: &str, known: impl IntoIterator<Item = String>) -> String {
    let given = given.to_lowercase();
    let mut near = Vec::from_iter(known.into_iter().filter_map(|it| Some((distance(&given, &it.to_lowercase())?, it))));
    near.sort();
    let best = near.iter().take_while(|(distance, _)| *distance == near[0].0).take(MOST);
    match &Vec::from_iter(best.map(|(_, name)| format!("`{name}`")))[..] {
        [] => String::new(),
        names => format!("; did you mean {}?", names.join(" or ")),
    }
}

/// The same short name goes first, then one that has it within, and then one that is a few slips away.
fn distance(given: &str, known: &str) -> Option<(usize, usize)> {
    let [(given_name, given_tag), (known_name, _)] = [given, known].map(|name| {
        let (model, tag) = name.split_once([':', '@']).unwrap_or((name, ""));
        let short = model.rsplit('/').next().unwrap_or(model);
        (short.trim_end_matches("-gguf").replace(['-', '_', '.', ' '], ""), tag)
    });
    // With Ollama, the tag is the model's size.
    let has_tag = known.contains(given_tag);
    let is_within = given_name.len() >= 3 && known_name.contains(&given_name);
    let allowed = (known_name.len() / 4).min(3);
    let rank = match given_name == known_name {
        true => 0,
        false if is_within => 1,
        false if given_name.len().abs_diff(known_name.len()) > allowed => return None,
        false => 1 + Some(strsim::damerau_levenshtein(&given_name, &known_name)).filter(|&it| it <= allowed)?,
    };
    Some((rank, usize::from(!has_tag)))
}

#[test]
fn a_short_name_or_a_slip_finds_its_model_and_a_stranger_none() {
    let known = ["Me/SmolLM2-135M-Instruct", "Me/SmolLM2-360M-Instruct", "u/Fox-GGUF:Q4_0", "u/Fox-GGUF:Q8_0"];
    for (given, meant) in [
        ("SmolLM2-135M-Instruct", &known[..1]),
        ("smollm2:360m", &known[1..2]),
        ("smollm2", &known[..2]),
        ("Me/SmolLM2-135M-Instrcut", &known[..1]),
        ("You/SmolLM2-360M-Instruct", &known[1..2]),
        ("fox:q8_0", &known[3..]),
        ("llama3.2", &[]),
        ("o", &[]),
        ("", &[]),
    ] {
        let offered = offer(given, known.map(String::from));
        assert_eq!(Vec::from_iter(known.into_iter().filter(|name| offered.contains(name))), meant, "{given}");
    }
}
