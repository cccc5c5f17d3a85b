//! Decides which of a repository's files a hub name means. There is no I/O here: the cache and the
//! hub are both given as listings.

use std::collections::BTreeMap;

use covey_convert::SINGLE_SHARD;
use covey_formats::PartName;

use super::{
    WeightsError,
    names::{conversion_type, is_gguf},
};

/// The files of one commit, by their `/`-separated paths, with their sizes.
pub(super) type Listing = BTreeMap<String, u64>;

const SHARD_INDEX: &str = "model.safetensors.index.json";

/// The GGUF file to take when none is asked for, best first.
const PREFERRED: [&str; 8] = ["Q4_K_M", "MXFP4", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Choice {
    Checkpoint,
    /// A file, or the first part of a split one.
    Gguf(String),
}

/// Chooses the files to use. A checkpoint wins wherever it can be converted to `quant`, so a node
/// that has only the checkpoint in its cache chooses as one that sees the whole repository does.
pub(super) fn choose(repo: &str, files: &Listing, quant: &str) -> Result<Choice, WeightsError> {
    let has = |name| files.contains_key(name);
    let checkpoint = has("config.json") && (has(SINGLE_SHARD) || has(SHARD_INDEX));
    let ggufs: Vec<&str> = files.keys().map(String::as_str).filter(|name| is_model(name)).collect();
    if checkpoint && (ggufs.is_empty() || conversion_type(quant).is_ok()) {
        return conversion_type(quant).map(|_| Choice::Checkpoint);
    }
    // The shortest name is the plain variant: Q4_K_M before UD-Q4_K_M.
    let labelled = |label: &str| {
        ggufs.iter().copied().filter(|name| has_label(name, label)).min_by_key(|name| name.len())
    };
    let found = match (quant, &ggufs[..]) {
        (_, []) => {
            return Err(WeightsError::Invalid(format!(
                "{repo} has neither a safetensors checkpoint nor a GGUF file; choose a repository \
                 that has one"
            )));
        }
        ("", &[only]) => Some(only),
        ("", _) => PREFERRED.into_iter().find_map(labelled),
        _ => ggufs.iter().copied().find(|name| *name == quant).or_else(|| labelled(quant)),
    };
    let Some(name) = found else {
        let wanted = if quant.is_empty() { "of a usual type" } else { quant };
        return Err(WeightsError::NotFound(format!(
            "{repo} has no GGUF file {wanted}; write {repo}:FILE with one of {}",
            ggufs.join(", ")
        )));
    };
    match PartName::all(name).into_iter().find(|part| !files.contains_key(part)) {
        Some(part) => {
            Err(WeightsError::NotFound(format!("{repo} lacks {part}; choose another type")))
        }
        None => Ok(Choice::Gguf(name.to_owned())),
    }
}

/// Whether a file is a model, or the first part of one. Projectors, drafters and importance
/// matrices are GGUF files too, but are not models.
pub(super) fn is_model(name: &str) -> bool {
    let file = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    is_gguf(name)
        && !file.contains("mmproj")
        && !["imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"]
            .iter()
            .any(|prefix| file.starts_with(prefix))
        && !file.ends_with("imatrix.gguf")
        && PartName::parse(name).is_none_or(|part| part.number == 1)
}

/// Whether the label is a whole word of the file's name. `_` may precede a label but cannot follow
/// one, so Q4_K does not find Q4_K_M.
pub(super) fn has_label(name: &str, label: &str) -> bool {
    let file = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    let label = label.to_lowercase();
    file.match_indices(&label).any(|(at, _)| {
        (at == 0 || file[..at].ends_with(['-', '.', '_']))
            && file[at + label.len()..].starts_with(['-', '.'])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(names: &[&str], quant: &str) -> String {
        let files = names.iter().map(|name| (name.to_string(), 1)).collect();
        match choose("o/r", &files, quant) {
            Ok(Choice::Checkpoint) => "checkpoint".into(),
            Ok(Choice::Gguf(name)) => name,
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_label_finds_the_plain_file_of_exactly_that_type() {
        let files = [
            "m-BF16.gguf",
            "m-IQ4_XS.gguf",
            "m-Q4_K_M.gguf",
            "m-UD-Q4_K_M.gguf",
            "m.q8_0.gguf",
            "mmproj-F16.gguf",
            "Q6_K/m-Q6_K-00001-of-00002.gguf",
            "Q6_K/m-Q6_K-00002-of-00002.gguf",
        ];
        assert_eq!(chosen(&files, ""), "m-Q4_K_M.gguf");
        assert_eq!(
            chosen(&["eagle3-m-Q8_0.gguf", "m-MXFP4.gguf", "m-F16.gguf"], ""),
            "m-MXFP4.gguf"
        );
        assert_eq!(chosen(&files, "Q8_0"), "m.q8_0.gguf");
        assert_eq!(chosen(&files, "ud-q4_k_m"), "m-UD-Q4_K_M.gguf");
        assert_eq!(chosen(&files, "m-BF16.gguf"), "m-BF16.gguf");
        assert_eq!(chosen(&files, "q6_k"), files[6]);
        assert!(chosen(&files[..7], "q6_k").contains(&format!("lacks {}", files[7])));
        for absent in ["f16", "Q4_K", "Q4_XS"] {
            assert!(chosen(&files, absent).contains("with one of Q6_K/"), "{absent}");
        }
    }

    #[test]
    fn a_checkpoint_wins_wherever_it_can_give_the_type() {
        let both = ["config.json", SINGLE_SHARD, "m-Q8_0.gguf", "m-Q5_K_M.gguf"];
        assert_eq!(chosen(&both, ""), "checkpoint");
        assert_eq!(chosen(&both, "Q8_0"), "checkpoint");
        assert_eq!(chosen(&both, "q5_k_m"), "m-Q5_K_M.gguf");
        assert!(chosen(&both[..2], "q5_k_m").contains("cannot be converted"));
        assert_eq!(chosen(&["config.json", "model.gguf"], ""), "model.gguf");
        assert!(chosen(&["config.json", "pytorch_model.bin"], "").contains("neither"));
    }
}
