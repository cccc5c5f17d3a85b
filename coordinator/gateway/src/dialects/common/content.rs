//! A message's content, in any dialect's parts, as the text that a model is shown.

use crate::{
    error::{ApiError, clip},
    http::field::Field,
};

/// The text of a message's parts, a line for each, with a placeholder for each image, sound or
/// file.
#[derive(Default)]
pub(crate) struct Content {
    lines: Vec<String>,
    /// The error that names the first omitted part, for messages in which a placeholder is not
    /// acceptable.
    pub unsupported: Option<ApiError>,
}

impl Content {
    /// Reads a string or an array of parts. Absent content is empty.
    pub fn read(content: &Field) -> Result<Self, ApiError> {
        let mut all = Self::default();
        all.add_all(content)?;
        Ok(all)
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn text(&self) -> String {
        self.lines.join("\n")
    }

    pub fn add_all(&mut self, content: &Field) -> Result<(), ApiError> {
        match content.value.as_str() {
            Some(text) => self.lines.push(text.into()),
            None => content.items()?.try_for_each(|part| self.add(&part))?,
        }
        Ok(())
    }

    pub fn add(&mut self, part: &Field) -> Result<(), ApiError> {
        if part.value.is_string() {
            return self.add_all(part);
        }
        let source = part.get("source");
        let text = match (part.get("type").text()?, source.value["type"].as_str()) {
            ("text" | "input_text" | "output_text" | "reasoning_text" | "summary_text", _) => {
                part.get("text")
            }
            ("refusal", _) => part.get("refusal"),
            ("tool_reference", _) => part.get("tool_name"),
            ("document", Some(kind @ ("text" | "content"))) => {
                self.add_headings(part, ["title", "context"])?;
                return self.add_all(&source.get(if kind == "text" { "data" } else { "content" }));
            }
            ("search_result", _) => {
                self.add_headings(part, ["title", "source"])?;
                return self.add_all(&part.get("content"));
            }
            (kind, _) => {
                self.omit(part, kind);
                return Ok(());
            }
        };
        self.lines.push(text.text()?.into());
        Ok(())
    }

    /// Puts a placeholder where a part of this `kind` was.
    pub fn omit(&mut self, part: &Field, kind: &str) {
        let known = ["image", "audio", "video", "document", "file"];
        let noun = known.into_iter().find(|noun| kind.contains(noun)).unwrap_or("attachment");
        self.lines.push(format!("[{noun} omitted: this model reads only text]"));
        self.unsupported.get_or_insert_with(|| {
            let problem = format!("the model takes text only, not \"{}\"", clip(kind));
            ApiError::unsupported(&part.path, problem)
        });
    }

    fn add_headings(&mut self, part: &Field, keys: [&str; 2]) -> Result<(), ApiError> {
        for key in keys {
            let heading = part.get(key).optional_text()?.filter(|text| !text.is_empty());
            self.lines.extend(heading.map(str::to_owned));
        }
        Ok(())
    }
}
