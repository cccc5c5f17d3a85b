//! Parses what a user types to name a model.

use std::path::{self, Path, PathBuf};

use covey_formats::PartName;
use covey_proto::peer::{ModelSource, model_source::Place};

use super::{
    WeightsError,
    choice::{has_label, is_model},
    files::{entries, with_extension},
    hub_url::HubName,
    names::{conversion_type, is_gguf},
};

/// Parses MODEL and `--quant`. Text that names an existing file or folder is a path, and so is text
/// that could not be a hub name; the rest is `owner/repo[:quant]`, or a URL on the hub.
///
/// A path need not exist here, since it may be meant for other nodes.
pub fn parse_source(text: &str, quant: Option<&str>) -> Result<ModelSource, WeightsError> {
    let path = Path::new(text);
    let plain = || HubName::plain(text).filter(|name| !is_gguf(&name.model.repo));
    if !path.exists()
        && let Some(HubName { model, quant: suffix }) = HubName::from_url(text)?.or_else(plain)
    {
        let quant = match (suffix.as_deref(), quant) {
            (Some(suffix), Some(flag))
                if !suffix.eq_ignore_ascii_case(flag) && !has_label(suffix, flag) =>
            {
                let message = format!("{text} asks for {suffix} and --quant for {flag}; give one");
                return Err(WeightsError::Invalid(message));
            }
            (suffix, flag) => suffix.or(flag).unwrap_or_default().to_owned(),
        };
        return Ok(ModelSource { place: Some(Place::Hub(model)), quant });
    }
    if text.is_empty() || (!path.exists() && path.is_relative()) {
        return Err(WeightsError::NotFound(format!(
            "there is no file or folder {text:?}; give a .gguf file, a Hugging Face folder or a \
             hub name such as HuggingFaceTB/SmolLM2-360M-Instruct"
        )));
    }
    let file = gguf_in(path, quant)?;
    let quant = if file.is_none() { quant } else { None };
    let path = file.as_deref().unwrap_or(path);
    // Symbolic links stay unresolved: in the hub's cache they lead to files with no meaningful
    // name.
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

/// The GGUF file that a folder means, if it has any and is no checkpoint. Of several, which may be
/// different models, `quant` must single one out.
fn gguf_in(folder: &Path, quant: Option<&str>) -> Result<Option<PathBuf>, WeightsError> {
    if with_extension(folder, "safetensors").next().is_some() && folder.join("config.json").exists()
    {
        return Ok(None);
    }
    let name = |file: PathBuf| Some(file.file_name()?.to_str()?.to_owned());
    // On other systems' file systems, macOS leaves a hidden `._` file beside each file.
    let names = entries(folder).filter_map(name).filter(|name| !name.starts_with('.'));
    let mut models: Vec<_> = names.filter(|name| is_model(name)).collect();
    models.sort();
    let is_meant = |name: &&String| quant.is_none_or(|quant| has_label(name, quant));
    match models.iter().filter(is_meant).collect::<Vec<_>>()[..] {
        [only] => Ok(Some(folder.join(only))),
        _ if models.is_empty() => Ok(None),
        _ => Err(WeightsError::Invalid(format!(
            "{} has {}; give the path of the one that you mean",
            folder.display(),
            models.join(", ")
        ))),
    }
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

/// Whether `cached`, which is pinned, is the model that a user means by `named`, which need not be.
pub(super) fn is_same_model(cached: &ModelSource, named: &ModelSource) -> bool {
    let theirs = cached.quant.to_lowercase();
    let ours = named.quant.to_lowercase();
    let converted = |quant: &str| conversion_type(quant).ok();
    let is_same_type = if is_gguf(&theirs) {
        ours.is_empty() || ours == theirs || has_label(&theirs, &ours)
    } else {
        converted(&theirs).is_some_and(|ty| converted(&ours) == Some(ty))
    };
    is_same_place(cached, named) && is_same_type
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
    fn a_folder_with_one_gguf_model_names_it_and_one_with_several_lists_them() {
        let folder = tempfile::tempdir().unwrap();
        let add = |name: &str| std::fs::write(folder.path().join(name), "").unwrap();
        let parse = |quant| parse_source(folder.path().to_str().unwrap(), quant);
        let parts = ["m-Q6_K-00001-of-00002.gguf", "m-Q6_K-00002-of-00002.gguf"];
        parts.into_iter().chain(["mmproj-F16.gguf", "._m.gguf", "config.json"]).for_each(add);
        let first = parse_source(folder.path().join(parts[0]).to_str().unwrap(), None).unwrap();
        assert_eq!(parse(None).unwrap(), first);

        add("other-Q4_K_M.gguf");
        assert!(parse(None).unwrap_err().to_string().contains("other-Q4_K_M.gguf"));
        assert_eq!(parse(Some("q6_k")).unwrap(), first);
        add("model.safetensors");
        assert_eq!(parse(None).unwrap().to_string(), folder.path().to_str().unwrap());
    }

    #[test]
    fn an_address_on_the_hub_is_the_same_source_as_its_plain_name() {
        let plain = parse_source("owner/model:Q4_K_M", None).unwrap();
        assert_eq!(parse_source("hf.co/owner/model:Q4_K_M", None).unwrap(), plain);
        let page = "https://huggingface.co/owner/model";
        assert_eq!(parse_source(page, Some("Q4_K_M")).unwrap(), plain);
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
