//! One call, read a character at a time from just after its opening marker.

use serde_json::{Map, Value};

use super::formats::{Body, CALL_ID, GEMMA_QUOTE, NameSuffix, Tags, ToolFormat};
use super::{Tool, values};

/// A name with what stands around it. Past this, the text was not a call.
pub(super) const MAX_HEAD_BYTES: usize = 512;

pub(super) enum Progress {
    Unfinished,
    /// The name is known, and the arguments are yet to come.
    Named(String),
    Done(String, Map<String, Value>),
    Malformed,
}

#[derive(Debug, Clone)]
pub(super) struct CallReader {
    format: &'static ToolFormat,
    name: Option<String>,
    text: String,
    scan: Scan,
    depth: usize,
    /// Where in `text` the last tagged argument ended.
    gap_start: usize,
    /// Where in `text` the arguments begin, once the name is known.
    arguments_start: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Scan {
    Outside,
    String,
    Escape,
    /// In a tagged argument or a Gemma string, which only its closing marker ends.
    Raw,
}

impl CallReader {
    pub fn new(format: &'static ToolFormat, name: Option<String>) -> Self {
        let (text, scan) = (String::new(), Scan::Outside);
        Self { format, name, text, scan, depth: 0, gap_start: 0, arguments_start: 0 }
    }

    /// The name, and the text of the arguments so far.
    pub fn named(&self) -> Option<(&str, &str)> {
        Some((self.name.as_deref()?, &self.text[self.arguments_start..]))
    }

    pub fn push(&mut self, c: char, tools: &[Tool]) -> Progress {
        match &self.format.body {
            Body::Object { .. } => self.push_object(c),
            Body::Named { name, suffix } if self.name.is_none() => {
                if c != '{' {
                    return self.push_head(c);
                }
                let head = std::mem::take(&mut self.text);
                self.push_json(c);
                self.take_name(name_in(&head, *name, *suffix))
            }
            Body::Named { .. } => match self.push_json(c) {
                Some(true) => self.finish_named().unwrap_or(Progress::Malformed),
                Some(false) => Progress::Unfinished,
                None => Progress::Malformed,
            },
            Body::Tagged(_) if self.name.is_none() => {
                if !matches!(c, '>' | '<' | '"' | '\n') {
                    return self.push_head(c);
                }
                let head = std::mem::replace(&mut self.text, c.into());
                self.take_name(Some(&head))
            }
            Body::Tagged(tags) => self.push_tagged(c, tags, tools),
        }
    }

    fn push_head(&mut self, c: char) -> Progress {
        self.text.push(c);
        if self.text.len() > MAX_HEAD_BYTES { Progress::Malformed } else { Progress::Unfinished }
    }

    fn take_name(&mut self, name: Option<&str>) -> Progress {
        self.name = name.map(str::trim).filter(|name| is_name(name)).map(str::to_owned);
        self.name.clone().map_or(Progress::Malformed, Progress::Named)
    }

    /// Whether the object is complete, or `None` if it cannot be one.
    fn push_json(&mut self, c: char) -> Option<bool> {
        let quotes = self.format.has_gemma_strings();
        let begins_quote = quotes && self.text.ends_with("<|");
        // Small models put real line breaks in strings.
        match (self.scan, c) {
            (Scan::String, '\n') => self.text.push_str("\\n"),
            (Scan::String, '\t') => self.text.push_str("\\t"),
            _ => self.text.push(c),
        }
        let ends_quote = quotes && self.text.ends_with(GEMMA_QUOTE);
        match (self.scan, c) {
            (Scan::Raw, _) if ends_quote => self.scan = Scan::Outside,
            (Scan::Outside, _) if ends_quote => self.scan = Scan::Raw,
            (Scan::Escape, _) => self.scan = Scan::String,
            (Scan::String, '\\') => self.scan = Scan::Escape,
            (Scan::String, '"') => self.scan = Scan::Outside,
            (Scan::Outside, '"') if !begins_quote => self.scan = Scan::String,
            (Scan::Outside, '{') => self.depth += 1,
            (Scan::Outside, '}') => {
                self.depth = self.depth.checked_sub(1)?;
                return Some(self.depth == 0);
            }
            (Scan::Outside, '<') if !quotes => return None,
            _ => {}
        }
        Some(false)
    }

    fn push_object(&mut self, c: char) -> Progress {
        let opens_inner = c == '{' && self.scan == Scan::Outside && self.depth == 1;
        match self.push_json(c) {
            None => Progress::Malformed,
            Some(true) => self.finish_object().unwrap_or(Progress::Malformed),
            Some(false)
                if opens_inner && self.name.is_none() && self.text.len() < MAX_HEAD_BYTES =>
            {
                self.arguments_start = self.text.len() - 1;
                let head = serde_json::from_str::<Value>(&format!("{}}}}}", self.text));
                match head.unwrap_or_default()["name"].as_str() {
                    Some(name) => self.take_name(Some(name)),
                    None => Progress::Unfinished,
                }
            }
            Some(false) => Progress::Unfinished,
        }
    }

    fn finish_object(&mut self) -> Option<Progress> {
        let mut object: Map<String, Value> = serde_json::from_str(&self.text).ok()?;
        let written = object.get("name")?.as_str()?.trim().to_owned();
        let name = self.name.take().unwrap_or(written);
        let arguments = match object.remove("arguments").or_else(|| object.remove("parameters")) {
            None | Some(Value::Null) => Map::new(),
            Some(Value::Object(arguments)) => arguments,
            Some(other) => serde_json::from_str(other.as_str()?).ok()?,
        };
        is_name(&name).then_some(Progress::Done(name, arguments))
    }

    fn finish_named(&mut self) -> Option<Progress> {
        let gemma = || self.format.has_gemma_strings().then(|| values::gemma_object(&self.text))?;
        let arguments = serde_json::from_str(&self.text).ok().or_else(gemma)?;
        Some(Progress::Done(self.name.take()?, arguments))
    }

    fn push_tagged(&mut self, c: char, tags: &Tags, tools: &[Tool]) -> Progress {
        self.text.push(c);
        if self.scan == Scan::Raw {
            if self.text.ends_with(tags.value[1].trim()) {
                (self.scan, self.gap_start) = (Scan::Outside, self.text.len());
            }
            return Progress::Unfinished;
        }
        let gap = &self.text[self.gap_start..];
        let marker = gap.trim_start_matches(['"', '>']).trim_start();
        let (key, close) = (tags.key[0], self.format.call[1].trim());
        if marker == close {
            let name = self.name.take().unwrap_or_default();
            let tool = tools.iter().find(|tool| tool.name == name);
            let schema = tool.map_or(&Value::Null, |tool| &tool.parameters);
            let arguments = values::tagged_object(&self.text[..self.gap_start], tags, schema);
            return arguments.map_or(Progress::Malformed, |it| Progress::Done(name, it));
        }
        if marker == key {
            self.scan = Scan::Raw;
        }
        let is_hopeful = key.starts_with(marker) || close.starts_with(marker);
        if is_hopeful && gap.len() < MAX_HEAD_BYTES {
            Progress::Unfinished
        } else {
            Progress::Malformed
        }
    }
}

fn name_in<'a>(head: &'a str, [before, after]: [&str; 2], suffix: NameSuffix) -> Option<&'a str> {
    let head = head.trim();
    let name = head.strip_prefix(before).unwrap_or(head).strip_suffix(after.trim())?;
    let cut = match suffix {
        NameSuffix::Nothing => None,
        NameSuffix::Index => name.rfind(':'),
        NameSuffix::Id => name.find(CALL_ID),
    };
    Some(&name[..cut.unwrap_or(name.len())])
}

pub(crate) fn is_name(text: &str) -> bool {
    !text.is_empty() && !text.contains(['\n', '<', '>', '"'])
}
