//! What a user types to name a model.

use std::path::{self, Path};

use covey_formats::{BlockType, PartName};
use covey_proto::peer::{HubModel, ModelSource, model_source::Place};

use super::{WeightsError, choice::has_label};

/// What a checkpoint can be converted to. The first is the default.
const CONVERSIONS: [BlockType; 4] =
    [BlockType::Q8_0, BlockType::Q4_0, BlockType::F16, BlockType::BF16];

/// Reads MODEL and `--quant`. Text that names an existing file or folder is a path, and so is text
/// that could not be a hub name; the rest is `owner/repo[:quant]`.
///
/// A path need not exist here, since it may be meant for other nodes.
pub fn parse_source(text: &str, quant: Option<&str>) -> Result<ModelSource, WeightsError> {
    let (repo, suffix) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
    let path = Path::new(text);
    if !path.exists() && is_repo_name(repo) && !is_gguf(repo) {
        let quant = match (suffix, quant) {
            (Some(suffix), Some(flag)) if !suffix.eq_ignore_ascii_case(flag) => {
                let message = format!("{text} asks for {suffix} and --quant for {flag}; give one");
                return Err(WeightsError::Invalid(message));
            }
            _ => suffix.or(quant).unwrap_or_default().to_owned(),
        };
        let hub = HubModel { repo: repo.to_owned(), revision: String::new() };
        return Ok(ModelSource { place: Some(Place::Hub(hub)), quant });
    }
    if text.is_empty() || (!path.exists() && path.is_relative()) {
        return Err(WeightsError::NotFound(format!(
            "there is no file or folder {text:?}; give a .gguf file, a Hugging Face folder or a \
             hub name such as HuggingFaceTB/SmolLM2-360M-Instruct"
        )));
    }
    // Links stay unresolved: in the hub's cache they lead to files with no meaningful name.
    let absolute = path::absolute(path).map_err(WeightsError::at(path))?;
    let Ok(absolute) = absolute.components().as_path().to_owned().into_os_string().into_string()
    else {
        let message = format!("the full path of {text} is not Unicode; move or link the model");
        return Err(WeightsError::Invalid(message));
    };
    let quant = quant.map(conversion_type).transpose()?;
    let quant = quant.map(|ty| ty.name().to_lowercase()).unwrap_or_default();
    Ok(ModelSource { place: Some(Place::Path(absolute)), quant })
}

/// The name that a model has without `--as`: the file's stem, the folder's name or the hub name.
pub fn default_name(source: &ModelSource) -> String {
    let Some(Place::Path(text)) = &source.place else { return source.to_string() };
    let path = Path::new(text);
    if let Some(part) = path.file_name().and_then(|name| PartName::parse(name.to_str()?)) {
        return part.stem.to_owned();
    }
    let name = if is_gguf(text) { path.file_stem() } else { path.file_name() };
    name.map_or_else(|| text.clone(), |name| name.to_string_lossy().into_owned())
}

/// The type that `quant` asks a checkpoint to be converted to.
pub fn conversion_type(quant: &str) -> Result<BlockType, WeightsError> {
    let named = |ty: &BlockType| quant.is_empty() || ty.name().eq_ignore_ascii_case(quant);
    CONVERSIONS.into_iter().find(named).ok_or_else(|| {
        WeightsError::Invalid(format!(
            "a checkpoint cannot be converted to {quant}; choose f16, bf16, q8_0 or q4_0, or use a \
             GGUF file of that type"
        ))
    })
}

/// Whether a file is named as GGUF files are.
pub fn is_gguf(name: impl AsRef<Path>) -> bool {
    name.as_ref().extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

/// Whether `cached`, which is pinned, is the model that a user means by `named`, which need not be.
pub(super) fn is_same_model(cached: &ModelSource, named: &ModelSource) -> bool {
    let (theirs, ours) = (cached.quant.to_lowercase(), named.quant.to_lowercase());
    let converted = |quant: &str| conversion_type(quant).ok();
    is_same_place(cached, named)
        && match is_gguf(&theirs) {
            true => ours.is_empty() || ours == theirs || has_label(&theirs, &ours),
            false => converted(&theirs).is_some_and(|ty| converted(&ours) == Some(ty)),
        }
}

/// Whether a user who removes `named` means `source`. With no type, they mean every type.
pub fn is_named(source: &ModelSource, named: &ModelSource) -> bool {
    is_same_model(source, named) || named.quant.is_empty() && is_same_place(source, named)
}

/// Whether two sources have the same path, or the same repository.
pub(super) fn is_same_place(a: &ModelSource, b: &ModelSource) -> bool {
    match (&a.place, &b.place) {
        (Some(Place::Hub(a)), Some(Place::Hub(b))) => a.repo == b.repo,
        (a, b) => a == b,
    }
}

/// The hub's own rule, which also makes the name safe in a URL and as a folder's name.
pub(super) fn is_repo_name(repo: &str) -> bool {
    let part = |part: &str| {
        (1..=96).contains(&part.len())
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            && !part.starts_with(['.', '-'])
            && !part.contains("..")
            && !part.contains("--")
    };
    repo.split_once('/').is_some_and(|(owner, name)| part(owner) && part(name))
}

pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hub_name_takes_its_quant_from_the_suffix_or_the_flag() {
        let shown = |text, quant| parse_source(text, quant).map(|source| default_name(&source));
        assert_eq!(shown("owner/model-1.5B", None).unwrap(), "owner/model-1.5B");
        assert_eq!(shown("owner/model:Q4_K_M", Some("q4_k_m")).unwrap(), "owner/model:Q4_K_M");
        assert_eq!(shown("owner/model", Some("f16")).unwrap(), "owner/model:f16");
        assert!(shown("owner/model:f16", Some("q8_0")).unwrap_err().to_string().contains("one"));
    }

    #[test]
    fn an_existing_path_wins_over_a_hub_name_and_becomes_absolute() {
        let source = parse_source("src/weights/", Some("Q4_0")).unwrap();
        let expected = path::absolute("src/weights").unwrap().to_str().unwrap().to_owned();
        assert_eq!(source.place, Some(Place::Path(expected)));
        assert_eq!((default_name(&source).as_str(), source.quant.as_str()), ("weights", "q4_0"));
    }

    #[test]
    fn only_a_gguf_file_loses_its_extension_in_the_name() {
        let name = |name| {
            let path = path::absolute(name).unwrap();
            default_name(&parse_source(path.to_str().unwrap(), None).unwrap())
        };
        assert_eq!(name("granite-3.1"), "granite-3.1");
        assert_eq!(name("granite-3.1.Q4_0.gguf"), "granite-3.1.Q4_0");
    }

    #[test]
    fn a_type_names_no_file_whose_own_type_only_contains_it() {
        let source = |quant| parse_source("owner/model", Some(quant)).unwrap();
        for (file, quant, is_meant) in [
            ("m-Q6_K.gguf", "q6_k", true),
            ("m-Q6_K.gguf", "m-Q6_K.gguf", true),
            ("m-Q6_K.gguf", "", true),
            ("Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K", true),
            ("m-Q6_K_L.gguf", "Q6_K", false),
            ("m-BF16.gguf", "F16", false),
            ("old/m-Q6_K.gguf", "m-Q6_K.gguf", false),
        ] {
            assert_eq!(is_named(&source(file), &source(quant)), is_meant, "{file} by {quant:?}");
        }
    }

    #[test]
    fn a_mistyped_path_is_not_looked_for_on_the_hub() {
        for text in ["", "model", "models/tiny.gguf", "./tiny", "../tiny", "a/b/c", "a/b c"] {
            assert!(matches!(parse_source(text, None), Err(WeightsError::NotFound(_))), "{text}");
        }
    }
}
