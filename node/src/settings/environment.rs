//! The environment, read once. Tests make their own.

use std::{
    collections::HashMap,
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use directories::BaseDirs;

/// The process's variables and the user's folders.
#[derive(Default)]
pub struct Environment {
    pub(super) variables: HashMap<OsString, OsString>,
    pub(super) home: Option<PathBuf>,
    /// Where the platform keeps this user's data on this machine. It must not roam: a node's
    /// identity belongs to one machine.
    pub(super) local_data: Option<PathBuf>,
}

impl Environment {
    pub fn of_process() -> Self {
        let folders = BaseDirs::new();
        Self {
            variables: std::env::vars_os().collect(),
            home: folders.as_ref().map(|folders| folders.home_dir().into()),
            local_data: folders.as_ref().map(|folders| folders.data_local_dir().into()),
        }
    }

    /// An environment with only these variables, and no folders.
    #[cfg(test)]
    pub fn with(variables: &[(&str, &str)]) -> Self {
        let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
        Self { variables: variables.collect(), ..Self::default() }
    }

    /// Reads a variable. An empty one counts as absent, because that is how a Compose file or a
    /// batch script leaves one out.
    pub fn text(&self, name: &str) -> Result<Option<&str>> {
        let Some(value) = self.variables.get(&OsString::from(name)) else { return Ok(None) };
        let value = value.to_str().ok_or_else(|| anyhow!("{name} is not UTF-8; set it again"))?;
        Ok(Some(value.trim()).filter(|value| !value.is_empty()))
    }

    pub fn path(&self, name: &str) -> Result<Option<PathBuf>> {
        Ok(self.text(name)?.map(|path| self.expand_home(Path::new(path))))
    }

    /// Replaces a leading `~`, which no shell has seen in a file or a quoted variable.
    pub fn expand_home(&self, path: &Path) -> PathBuf {
        match (path.strip_prefix("~"), &self.home) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => path.into(),
        }
    }
}
