//! The order of precedence: a flag, then `COVEY_<FLAG>`, then `config.toml`. A bad value is an
//! error even where a higher layer hides it, so that it does not wait for the day the flag is
//! dropped.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

use super::{Environment, file::ConfigFile};

type Parser<T> = fn(&str) -> Result<T, String>;

/// The two layers below the flags.
pub struct Layers<'a> {
    environment: &'a Environment,
    data_dir: &'a Path,
    file: ConfigFile,
}

impl<'a> Layers<'a> {
    pub fn read(environment: &'a Environment, data_dir: &'a Path) -> Result<Self> {
        Ok(Self { environment, data_dir, file: ConfigFile::read(&data_dir.join("config.toml"))? })
    }

    /// Resolves a setting that has one value.
    pub fn one<T>(
        &mut self,
        name: &'static str,
        flag: Option<T>,
        parse: Parser<T>,
    ) -> Result<Option<T>> {
        Ok(flag.or(self.variable(name, parse)?).or(self.key(name, parse)?))
    }

    /// Resolves a setting that is a path, and returns it with the folder that a relative path
    /// starts from. For a value in the file that is the file's folder, so that it means the same
    /// wherever the command runs.
    pub fn path(
        &mut self,
        name: &'static str,
        flag: Option<PathBuf>,
    ) -> Result<Option<(PathBuf, &'a Path)>> {
        let given = flag.or(self.variable(name, super::values::path)?);
        let stored = self.key(name, super::values::path)?;
        let found =
            given.map(|path| (path, Path::new(""))).or(stored.map(|path| (path, self.data_dir)));
        Ok(found.map(|(path, base)| (self.environment.expand_home(&path), base)))
    }

    /// Resolves a repeatable setting. The highest layer that has any value gives them all.
    pub fn many<T>(
        &mut self,
        name: &'static str,
        flag: Vec<T>,
        parse: Parser<T>,
    ) -> Result<Vec<T>> {
        let variable =
            self.variable(name, |list| list.split(',').map(str::trim).map(parse).collect())?;
        let stored = match self.file.take(name)? {
            Some(entry) => (entry.values.iter().map(|value| parse(value)))
                .collect::<Result<_, _>>()
                .map_err(|problem| self.file.error(&entry, &problem))?,
            None => Vec::new(),
        };
        Ok(if flag.is_empty() { variable.unwrap_or(stored) } else { flag })
    }

    /// Refuses keys that no setting asked for.
    pub fn finish(self) -> Result<()> {
        self.file.finish()
    }

    fn variable<T>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>> {
        let variable = format!("COVEY_{}", name.to_uppercase().replace('-', "_"));
        let value = self.environment.text(&variable)?.map(parse).transpose();
        value.map_err(|problem| anyhow!("bad value in {variable}: {problem}"))
    }

    fn key<T>(&mut self, name: &'static str, parse: Parser<T>) -> Result<Option<T>> {
        let Some(entry) = self.file.take(name)? else { return Ok(None) };
        let value = match &entry.values[..] {
            [value] if !entry.is_list => parse(value),
            _ => Err("it takes one value, not a list".into()),
        };
        value.map(Some).map_err(|problem| self.file.error(&entry, &problem))
    }
}
