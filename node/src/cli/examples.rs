//! The examples with which `--help` ends.

pub const COVEY: &str = "\
Examples:
  covey run HuggingFaceTB/SmolLM2-360M-Instruct \"What is the capital of France?\"
  covey node join                  # create a cluster, and print its invite
  covey node join covey1...        # join it from another PC
  covey model load model.gguf      # serve it on every node, at http://127.0.0.1:7400
  covey doctor                     # find out why something does not work";

pub const RUN: &str = "\
Examples:
  covey run HuggingFaceTB/SmolLM2-360M-Instruct      # chat
  covey run model.gguf \"Name three rivers.\" --temperature 0
  covey run model.gguf --system \"Summarize this.\" < notes.txt > summary.txt";

pub const JOIN: &str = "\
Examples:
  covey node join                                    # create a cluster, or rejoin it
  covey node join covey1... --name attic --memory 12GB
  covey node join --api 0.0.0.0:7400 --api-key KEY   # serve other machines' clients too";

pub const LOAD: &str = "\
Examples:
  covey model load ibm-granite/granite-3.1-1b-a400m-instruct --as granite
  covey model load model.gguf --context 32768 --kv-type q8_0
  covey model load model.gguf --layers desk=20,laptop=12";

pub const PLAN: &str = "\
Examples:
  covey plan model.gguf --split pipeline
  covey plan Qwen/Qwen3-235B-A22B --quant q4_k_m --cluster office.toml";

pub const BENCH: &str = "\
Examples:
  covey bench
  covey bench --gpu
  covey bench --url http://127.0.0.1:8080 --json";

pub const DOCTOR: &str = "\
Examples:
  covey doctor
  covey doctor covey1...           # why does this invite not work from here?
  covey doctor --peer 192.168.1.20:7470";

pub const COMPLETIONS: &str = "\
Examples:
  covey completions bash > ~/.local/share/bash-completion/completions/covey
  covey completions fish > ~/.config/fish/completions/covey.fish";

#[cfg(test)]
mod tests {
    use clap::{Command, CommandFactory};

    use crate::cli::Cli;

    /// The words that a shell would give the program.
    fn words(line: &str) -> Vec<&str> {
        let line = line.split(['#', '<', '>']).next().unwrap();
        let parts = line.split('"').enumerate();
        let split = |(index, part)| match index % 2 {
            0 => str::split_whitespace(part).collect(),
            _ => vec![part],
        };
        parts.flat_map(split).collect()
    }

    fn examples(command: &Command) -> String {
        let own = command.get_after_help().map(|help| format!("{help}\n"));
        own.into_iter().chain(command.get_subcommands().map(examples)).collect()
    }

    #[test]
    fn every_example_is_a_valid_command() {
        let text = examples(&Cli::command());
        let lines: Vec<_> = text.lines().filter(|line| line.starts_with("  covey")).collect();
        assert!(lines.len() > 20);
        for line in lines {
            Cli::command().try_get_matches_from(words(line)).unwrap();
        }
    }
}
