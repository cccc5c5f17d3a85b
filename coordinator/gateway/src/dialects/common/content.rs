//! A message's content, in any dialect's parts, as the text that a model is shown.

use crate::{
    error::{ApiError, clip},
    http::field::Part,
};

/// The texts of a message's parts, a line each, with a note in the place of each image, sound or
/// file.
#[derive(Default)]
pub(crate) struct Content {
    lines: Vec<String>,
    /// Names the first part that became a note, for a message in which a note will not do.
    pub refusal: Option<ApiError>,
}

impl Content {
    /// Reads a string or an array of parts. Absent content is empty.
    pub fn read(content: &Part) -> Result<Self, ApiError> {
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

    pub fn add_all(&mut self, content: &Part) -> Result<(), ApiError> {
        match content.value.as_str() {
            Some(text) => self.lines.push(text.into()),
            None => content.items()?.try_for_each(|part| self.add(&part))?,
        }
        Ok(())
    }

    pub fn add(&mut self, part: &Part) -> Result<(), ApiError> {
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
                self.leave_out(part, kind);
                return Ok(());
            }
        };
        self.lines.push(text.text()?.into());
        Ok(())
    }

    /// Puts a note in the place of a part of this `kind`.
    pub fn leave_out(&mut self, part: &Part, kind: &str) {
        let known = ["image", "audio", "video", "document", "file"];
        let noun = known.into_iter().find(|noun| kind.contains(noun)).unwrap_or("attachment");
        self.lines.push(format!("[{noun} omitted: this model reads only text]"));
        self.refusal.get_or_insert_with(|| {
            let problem = format!("the model takes text only, not \"{}\"", clip(kind));
            ApiError::unsupported(&part.path, problem)
        });
    }

    fn add_headings(&mut self, part: &Part, keys: [&str; 2]) -> Result<(), ApiError> {
        for key in keys {
            let heading = part.get(key).optional_text()?.filter(|text| !text.is_empty());
            self.lines.extend(heading.map(str::to_owned));
        }
        Ok(())
    }
}
