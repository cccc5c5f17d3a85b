//! Reads `config.toml` into keys and the text of their values.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, bail};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

/// One key of the file.
pub struct Entry {
    /// The key as the file spells it.
    key: String,
    line: usize,
    /// A plain value gives one entry here, and a list any number.
    pub values: Vec<String>,
    pub is_list: bool,
}

/// The keys that no setting has taken yet.
pub struct ConfigFile {
    path: PathBuf,
    entries: Vec<Entry>,
    known: Vec<&'static str>,
}

impl ConfigFile {
    /// Reads the file. One that does not exist has no keys.
    pub fn read(path: &Path) -> Result<Self> {
        let shown = path.display();
        let text = match fs::read_to_string(path) {
            Ok(text) => text,
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                bail!("{shown} is not UTF-8; save it as UTF-8")
            }
            Err(error) => bail!("cannot read {shown}: {error}; check --data-dir"),
        };
        let mut file = Self { path: path.into(), entries: Vec::new(), known: Vec::new() };
        let table = DeTable::parse(&text).map_err(|error| file.syntax_error(&text, &error))?;
        for (key, value) in table.get_ref() {
            let line = line_at(&text, key.span().start);
            let mut entry =
                Entry { key: key.to_string(), line, values: Vec::new(), is_list: false };
            let values = match value.get_ref() {
                DeValue::Array(values) => {
                    entry.is_list = true;
                    values.iter().map(|value| plain_text(&text, value)).collect()
                }
                _ => plain_text(&text, value).map(|value| vec![value]),
            };
            let flat = "the file has no sections or tables; write each key at its top level";
            entry.values = values.ok_or_else(|| file.error(&entry, flat))?;
            file.entries.push(entry);
        }
        Ok(file)
    }

    /// Takes the key that is spelled like the flag, with `-` or `_`.
    pub fn take(&mut self, flag: &'static str) -> Result<Option<Entry>> {
        self.known.push(flag);
        let mut found: Vec<_> =
            self.entries.extract_if(.., |entry| entry.key.replace('_', "-") == flag).collect();
        if let [first, second, ..] = &found[..] {
            return Err(self.error(second, &format!("`{}` is the same key; keep one", first.key)));
        }
        Ok(found.pop())
    }

    /// Refuses any key that was not taken, since a misspelled `api-key` would leave the API open.
    pub fn finish(&self) -> Result<()> {
        let Some(entry) = self.entries.iter().min_by_key(|entry| entry.line) else { return Ok(()) };
        let problem = match entry.key.replace('_', "-").as_str() {
            "data-dir" => {
                "this file is found by that folder; use --data-dir or COVEY_DATA_DIR".into()
            }
            _ => format!("there is no such key; the keys are {}", self.known.join(", ")),
        };
        Err(self.error(entry, &problem))
    }

    pub fn error(&self, entry: &Entry, problem: &str) -> anyhow::Error {
        anyhow!("{}, line {}, key `{}`: {problem}", self.path.display(), entry.line, entry.key)
    }

    /// Describes a syntax error without the parser's own message, which quotes the line and so may
    /// show an API key.
    fn syntax_error(&self, text: &str, error: &toml::de::Error) -> anyhow::Error {
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        let key = text.lines().nth(line - 1).and_then(|line| line.split_once('='));
        anyhow!(
            "{}, line {line}{}: {}; write TOML like name = \"desk\", with a Windows path in single \
             quotes",
            self.path.display(),
            key.map(|(key, _)| format!(", key `{}`", key.trim())).unwrap_or_default(),
            error.message().trim_end()
        )
    }
}

/// The text of a scalar. A number or a boolean keeps its spelling, so that `api-key = 0x10` is not
/// the key "16".
fn plain_text(source: &str, value: &Spanned<DeValue<'_>>) -> Option<String> {
    match value.get_ref() {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Array(_) | DeValue::Table(_) => None,
        _ => source.get(value.span()).map(String::from),
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}
