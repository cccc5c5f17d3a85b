//! The hub's URLs, as people copy them from a browser or from another program's instructions.

use covey_proto::peer::HubModel;
use percent_encoding::percent_decode_str;
use reqwest::Url;

use super::{
    WeightsError,
    names::{is_gguf, is_repo_name, is_revision},
};

const HOSTS: [&str; 3] = ["hf.co", "huggingface.co", "www.huggingface.co"];

/// A model of the hub as a user names it.
#[derive(Debug, PartialEq)]
pub(super) struct HubName {
    pub model: HubModel,
    /// A type, or the path of a GGUF file.
    pub quant: Option<String>,
}

impl HubName {
    /// Reads `owner/repo[:quant]`.
    pub fn plain(text: &str) -> Option<Self> {
        let (repo, quant) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        // Ollama calls the default type "latest".
        let quant = quant.filter(|quant| *quant != "latest").map(str::to_owned);
        let model = HubModel { repo: repo.to_owned(), revision: String::new() };
        is_repo_name(repo).then_some(Self { model, quant })
    }

    /// Parses the URL of a repository, or of a folder or a file in it. Returns `None` for text that
    /// is no URL at all.
    pub fn from_url(text: &str) -> Result<Option<Self>, WeightsError> {
        let is_hub = |host: &str| HOSTS.iter().any(|known| known.eq_ignore_ascii_case(host));
        let full = match (text.split_once("://"), text.split_once('/')) {
            (Some(("hf", rest)), _) => match rest.splitn(3, '/').collect::<Vec<_>>()[..] {
                [owner, repo, file] => format!("https://hf.co/{owner}/{repo}/blob/main/{file}"),
                _ => format!("https://hf.co/{rest}"),
            },
            (Some(("http" | "https", _)), _) => text.to_owned(),
            (None, Some((host, _))) if is_hub(host) => format!("https://{text}"),
            _ => return Ok(None),
        };
        let url = Url::parse(&full).ok().filter(|url| url.host_str().is_some_and(is_hub));
        url.as_ref().and_then(Self::at).map(Some).ok_or_else(|| {
            WeightsError::Invalid(format!(
                "{text} is not the address of a model on Hugging Face; give one like \
                 hf.co/OWNER/REPO, or download the file and give its path"
            ))
        })
    }

    fn at(url: &Url) -> Option<Self> {
        let path = percent_decode_str(url.path()).decode_utf8().ok()?;
        let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        let ([owner, repo], rest) = segments.split_first_chunk()?;
        let mut name = Self::plain(&format!("{owner}/{}", repo.trim_end_matches(".git")))?;
        match rest {
            [] => {}
            [view @ ("tree" | "blob" | "resolve"), revision, within @ ..]
                if is_revision(revision) =>
            {
                if *revision != "main" {
                    name.model.revision = (*revision).to_owned();
                }
                // Repositories keep the parts of each type in a folder of that type's name.
                let folder =
                    if *view == "tree" { within.last().map(ToString::to_string) } else { None };
                name.quant = Some(within.join("/")).filter(|file| is_gguf(file)).or(folder);
            }
            _ => return None,
        }
        let shown =
            url.query_pairs().find(|(key, file)| key == "show_file_info" && is_gguf(&**file));
        name.quant = shown.map(|(_, file)| file.into_owned()).or(name.quant);
        Some(name)
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

    use super::*;

    #[test]
    fn each_form_of_address_names_its_repository_revision_and_file() {
        for (text, revision, quant) in [
            ("hf.co/o/r", "", None),
            ("hf.co/o/r:Q4_K_M", "", Some("Q4_K_M")),
            ("hf.co/o/r:latest", "", None),
            ("HuggingFace.co/o/r/", "", None),
            ("https://huggingface.co/o/r.git", "", None),
            ("https://huggingface.co/o/r?library=transformers#usage", "", None),
            ("https://huggingface.co/o/r/tree/main", "", None),
            ("https://huggingface.co/o/r/tree/v2/Q6_K", "v2", Some("Q6_K")),
            ("https://huggingface.co/o/r/blob/main/config.json", "", None),
            (
                "https://huggingface.co/o/r/resolve/main/a/m%2B1.gguf?download=true",
                "",
                Some("a/m+1.gguf"),
            ),
            ("https://huggingface.co/o/r?show_file_info=m.gguf", "", Some("m.gguf")),
            ("hf://o/r/m.gguf", "", Some("m.gguf")),
        ] {
            let model = HubModel { repo: "o/r".into(), revision: revision.into() };
            let expected = HubName { model, quant: quant.map(String::from) };
            assert_eq!(HubName::from_url(text).unwrap(), Some(expected), "{text}");
        }
        for text in ["https://example.org/o/r", "hf.co/o", "hf.co/datasets/o/r", "hf.co/o/.."] {
            assert!(HubName::from_url(text).is_err(), "{text}");
        }
    }

    #[test]
    fn no_address_names_a_folder_outside_the_cache() {
        let words = ["o", "/", "/", "..", "%2F", "%2e%2e", "%ff", "tree", ":", "?", "\\", "é", "#"];
        for seed in 0..5000 {
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
            let count = rng.random_range(0..9);
            let path: String =
                (0..count).map(|_| words[rng.random_range(0..words.len())]).collect();
            if let Ok(Some(HubName { model, .. })) = HubName::from_url(&format!("hf.co/o/{path}")) {
                assert!(is_repo_name(&model.repo) && !model.revision.contains(".."), "seed {seed}");
            }
        }
    }
}
