//! Guesses what a mistyped name was meant to be.

/// Longer text is no typo, and would be slow to compare.
const MAX_BYTES: usize = 512;

/// The share of its characters that a name must have right.
const MIN_LIKENESS: f64 = 0.7;

/// Gives a sentence to append to an error message, which names the nearest of `known`. It is empty
/// if none is near.
pub fn did_you_mean(typed: &str, known: &[impl AsRef<str>]) -> String {
    if typed.len() > MAX_BYTES || known.iter().any(|name| name.as_ref() == typed) {
        return String::new();
    }
    let typed = typed.to_lowercase();
    let typed_end = last_part(&typed);
    let likeness = |name: &str| {
        let name = name.to_lowercase();
        // People leave out the end of a name.
        let end = last_part(&name);
        let is_start = typed_end.len() >= 3 && end.starts_with(typed_end);
        let likeness = strsim::normalized_damerau_levenshtein(typed_end, end);
        likeness.max(if is_start { MIN_LIKENESS } else { 0.0 })
    };
    let scored = known.iter().map(|name| (likeness(name.as_ref()), name.as_ref()));
    let best =
        scored.filter(|&(score, _)| score >= MIN_LIKENESS).max_by(|(a, _), (b, _)| a.total_cmp(b));
    best.map(|(_, name)| format!(". Did you mean `{name}`?")).unwrap_or_default()
}

/// Strips a name's owner or folder, and its extension. People often leave those out, and they make
/// different names look alike.
fn last_part(name: &str) -> &str {
    name.rsplit(['/', '\\']).next().unwrap_or(name).trim_end_matches(".gguf")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_typo_or_a_part_finds_its_name_and_another_word_finds_none() {
        let known = ["granite", "Owner/SmolLM2-135M-Instruct", "Owner/SmolLM2-360M-Instruct"];
        for (typed, meant) in
            [("grnaite", 0), ("GRANITE", 0), ("smollm2-135m", 1), ("Owner/SmolLM-360M-Instruct", 2)]
        {
            assert_eq!(did_you_mean(typed, &known), format!(". Did you mean `{}`?", known[meant]));
        }
        for typed in ["llama", "", "granite", "Owner/Mistral-7B"] {
            assert_eq!(did_you_mean(typed, &known), "");
        }
    }
}
