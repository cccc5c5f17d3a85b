//! The `covey` binary, and other programs that are run to their end.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

/// The `covey` that was built with the running test or benchmark, behind `wrapper` (such as
/// `taskset -c 0`), and without the user's own settings. It uses no GPU unless a flag says so, since
/// only CPUs agree bit for bit.
pub fn covey(wrapper: &[String]) -> Result<Command> {
    Ok(covey_at(&binary()?, wrapper))
}

/// Returns a command like that of [`covey`], for the build at `binary`.
pub(crate) fn covey_at(binary: &Path, wrapper: &[String]) -> Command {
    let mut command = Command::new(wrapper.first().map_or(binary, Path::new));
    if let [_, arguments @ ..] = wrapper {
        command.args(arguments).arg(binary);
    }
    for (name, _) in env::vars_os() {
        let is_setting = |name: &str| name.starts_with("COVEY_") || name.starts_with("OTEL_");
        if name.to_str().is_some_and(is_setting) && name != "COVEY_LOG" {
            command.env_remove(name);
        }
    }
    command.env("COVEY_ALLOW_SLEEP", "true").env("COVEY_DEVICE", "cpu").stdin(Stdio::null());
    command
}

fn binary() -> Result<PathBuf> {
    let own = env::current_exe()?;
    let name = format!("covey{}", env::consts::EXE_SUFFIX);
    let mut places = own.ancestors().skip(1).take(2).map(|folder| folder.join(&name));
    places.find(|place| place.is_file()).context("run `cargo build --release` first")
}

/// The standard output of a command that must succeed.
pub fn stdout_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// The one error message of a `covey` command that must fail.
pub fn refusal(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    let stderr = String::from_utf8(output.stderr)?;
    let errors: Vec<_> = stderr.lines().filter(|line| line.starts_with("error: ")).collect();
    let is_clear = errors.len() == 1 && !stderr.contains("panicked") && output.stdout.is_empty();
    ensure!(!output.status.success() && is_clear, "{command:?} gave {}: {stderr}", output.status);
    Ok(errors[0].to_owned())
}

/// Sends a Unix signal, such as `STOP`, `CONT` or `TERM`.
pub fn signal(process: u32, name: &str) -> Result<()> {
    stdout_of(Command::new("sh").args(["-c", &format!("kill -s {name} {process}")])).map(drop)
}
