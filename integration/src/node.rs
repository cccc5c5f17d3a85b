//! Runs one `covey node join` as a child process.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Api, covey, eventually, program::covey_at, signal, stdout_of};

const ANY_PORT: &str = "127.0.0.1:0";

/// How a node is started.
#[derive(Clone, Debug, Default)]
pub struct Launch {
    /// The node's `--name`.
    pub name: String,
    /// The node's `COVEY_SECRET`. Without one, it creates a cluster or takes an invite from
    /// `arguments`.
    pub secret: Option<String>,
    /// Another build of `covey` to run, in place of the one that was built with this program.
    pub program: Option<PathBuf>,
    /// A program under which the node runs, such as `taskset -c 0`.
    pub wrapper: Vec<String>,
    /// Further arguments. They override the defaults, which are free loopback ports, no multicast
    /// and one thread.
    pub arguments: Vec<String>,
}

impl Launch {
    /// The launch of a node with the secret that all such launches share.
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), secret: Some("5e".repeat(32)), ..Self::default() }
    }

    /// Adds arguments.
    #[must_use]
    pub fn with(mut self, arguments: &[&str]) -> Self {
        self.arguments.extend(arguments.iter().map(ToString::to_string));
        self
    }

    /// Starts the node in a new data folder, and waits until its ports are open.
    pub async fn start(self) -> Result<Node> {
        self.start_in(&std::env::temp_dir()).await
    }

    /// Like [`start`](Self::start), but the data folder is made in `parent`.
    pub async fn start_in(self, parent: &Path) -> Result<Node> {
        let folder = tempfile::tempdir_in(parent)?;
        let process = self.spawn(&folder, ANY_PORT)?;
        let mut node = Node { launch: self, process, folder, addresses: Default::default() };
        node.await_ports().await?;
        Ok(node)
    }

    fn covey(&self) -> Result<Command> {
        match &self.program {
            Some(program) => Ok(covey_at(program, &self.wrapper)),
            None => covey(&self.wrapper),
        }
    }

    fn spawn(&self, folder: &TempDir, listen: &str) -> Result<Child> {
        let mut command = self.covey()?;
        command.args(["node", "join", "--name", &self.name]).args(&self.arguments);
        command.arg("--data-dir").arg(folder.path()).current_dir(folder.path());
        command.envs([
            ("COVEY_LISTEN", listen),
            ("COVEY_API", ANY_PORT),
            ("COVEY_ADMIN", ANY_PORT),
        ]);
        command.envs([("COVEY_NO_MDNS", "true"), ("COVEY_THREADS", "1")]);
        command.envs(self.secret.iter().map(|secret| ("COVEY_SECRET", secret)));
        let log = File::create(folder.path().join("log"))?;
        Ok(command.stdout(log.try_clone()?).stderr(log).spawn()?)
    }
}

/// A running node. Dropping it kills it, and prints its log for a failed test to show.
pub struct Node {
    launch: Launch,
    process: Child,
    folder: TempDir,
    addresses: Addresses,
}

#[derive(Default)]
struct Addresses {
    listen: String,
    api: String,
    admin: String,
}

impl Node {
    /// The node's `--name`.
    pub fn name(&self) -> &str {
        &self.launch.name
    }

    /// Where other nodes reach this one.
    pub fn listen_address(&self) -> &str {
        &self.addresses.listen
    }

    /// Where the node's HTTP API listens.
    pub fn api_address(&self) -> &str {
        &self.addresses.api
    }

    /// Where the node's admin service listens.
    pub fn admin_address(&self) -> &str {
        &self.addresses.admin
    }

    /// The id of the node's process, for another program that must signal it.
    pub fn process_id(&self) -> u32 {
        self.process.id()
    }

    /// A client of the node's HTTP API.
    pub fn api(&self) -> Api {
        Api::new(&self.addresses.api)
    }

    /// The node's `--data-dir`.
    pub fn data_dir(&self) -> &Path {
        self.folder.path()
    }

    /// All that the node has written so far.
    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }

    /// A `covey` command that talks to this node.
    pub fn command(&self, arguments: &[&str]) -> Result<Command> {
        let mut command = self.launch.covey()?;
        command.args(arguments).args(["--admin", &self.addresses.admin]);
        command.arg("--data-dir").arg(self.folder.path());
        Ok(command)
    }

    /// A command that runs another program under this node's wrapper, such as in its namespace.
    pub fn beside(&self, program: &str) -> Command {
        let mut command = Command::new("env");
        command.args(&self.launch.wrapper).arg(program);
        command
    }

    /// The output of a [`command`](Self::command) that must succeed.
    pub fn run(&self, arguments: &[&str]) -> Result<String> {
        stdout_of(&mut self.command(arguments)?)
    }

    /// The output of `covey status --json`.
    pub fn status(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.run(&["status", "--json"])?)?)
    }

    /// Loads `model` under the name `m`, and returns its entry in the status.
    pub fn load(&self, model: &str, flags: &[&str]) -> Result<Value> {
        self.run(&[&["model", "load", model, "--as", "m"], flags].concat())?;
        Ok(self.status()?["models"][0].take())
    }

    /// Like [`load`](Self::load), but for a copy of the file that no other node can see. It needs
    /// Linux.
    pub fn load_own_copy(&self, model: &str, flags: &[&str]) -> Result<Value> {
        stdout_of(&mut self.own_copy_command(model, flags)?)?;
        Ok(self.status()?["models"][0].take())
    }

    /// The command behind [`load_own_copy`](Self::load_own_copy). The path that it names leads each
    /// process to its own data folder.
    pub fn own_copy_command(&self, model: &str, flags: &[&str]) -> Result<Command> {
        let copy = self.data_dir().join("own.gguf");
        if !copy.exists() {
            fs::copy(model, copy)?;
        }
        let mut load = self.command(&["model", "load", "/proc/self/cwd/own.gguf", "--as", "m"])?;
        load.args(flags).current_dir(self.data_dir());
        Ok(load)
    }

    /// Waits until the node has written `text`.
    pub async fn await_log(&self, text: &str) -> Result<()> {
        eventually(async || {
            ensure!(self.log().contains(text), "{text:?} is not in the log");
            Ok(())
        })
        .await
    }

    /// Waits until the node's status is as wanted, and returns that status.
    pub async fn await_status(&self, is_wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        eventually(async || {
            let status = self.status()?;
            ensure!(is_wanted(&status), status);
            Ok(status)
        })
        .await
    }

    /// Waits until the node sees exactly `count` ready nodes.
    pub async fn await_nodes(&self, count: usize) -> Result<()> {
        let is_ready = |node: &&Value| node["state"] == "ready";
        let ready = |status: &Value| {
            status["nodes"].as_array().into_iter().flatten().filter(is_ready).count()
        };
        self.await_status(|status| ready(status) == count).await.map(drop)
    }

    /// The most memory that the node has had resident, as Linux counts it.
    pub fn peak_resident_bytes(&self) -> Result<u64> {
        self.memory("VmHWM:")
    }

    /// The memory that the node has resident now.
    pub fn resident_bytes(&self) -> Result<u64> {
        self.memory("VmRSS:")
    }

    fn memory(&self, field: &str) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let line =
            status.lines().find_map(|line| line.strip_prefix(field)).context("no such field")?;
        Ok(line.trim_end_matches("kB").trim().parse::<u64>()? << 10)
    }

    /// The time that all the node's threads have run, as Linux counts it.
    pub fn cpu_time(&self) -> Result<Duration> {
        // After the name come the fields from the third on. The 14th and 15th are in hundredths.
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.process.id()))?;
        let fields = stat.rsplit_once(") ").context("no name")?.1.split(' ');
        let ticks = fields.skip(11).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?;
        Ok(Duration::from_millis(10 * ticks))
    }

    /// Sends a Unix signal, such as `STOP`, `CONT` or `TERM`.
    pub fn signal(&self, name: &str) -> Result<()> {
        signal(self.process.id(), name)
    }

    /// Kills the node, with no warning to it or its peers.
    pub fn kill(&mut self) -> Result<()> {
        self.process.kill()?;
        self.process.wait()?;
        Ok(())
    }

    /// Asks the node to stop, and waits until it has.
    pub fn stop(&mut self) -> Result<()> {
        self.signal("TERM")?;
        self.wait()
    }

    /// Waits until the node has ended, and fails if it ended with an error.
    pub fn wait(&mut self) -> Result<()> {
        ensure!(self.process.wait()?.success(), self.log());
        Ok(())
    }

    /// Kills the node, and starts it again from its data folder on the same `--listen`.
    pub async fn restart(&mut self) -> Result<()> {
        self.kill()?;
        self.process = self.launch.spawn(&self.folder, self.listen_address())?;
        self.await_ports().await
    }

    async fn await_ports(&mut self) -> Result<()> {
        let line = eventually(async || {
            let log = self.log();
            let line = log.lines().find(|line| line.contains(" admin=")).map(String::from);
            ensure!(line.is_some() || self.process.try_wait()?.is_some(), "it has not started");
            Ok(line)
        });
        let Some(line) = line.await? else { bail!("{} ended: {}", self.name(), self.log()) };
        let field = |name| {
            let value = line.split(' ').find_map(|word| word.strip_prefix(name));
            value.map(String::from).with_context(|| format!("no {name} in {line}"))
        };
        self.addresses =
            Addresses { listen: field("listen=")?, api: field("api=")?, admin: field("admin=")? };
        Ok(())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill().ok();
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.name(), self.log());
        }
    }
}
