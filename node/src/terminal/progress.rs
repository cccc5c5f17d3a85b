//! Progress of long work: bars on a terminal, and occasional plain lines in a log.

use std::{
    collections::BTreeMap,
    sync::{LazyLock, Mutex, PoisonError},
    time::{Duration, Instant},
};

use covey_proto::{admin::LoadProgress, peer::Progress};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::{note, text};

/// Every bar of the process, so that notes and logs can be written above them.
pub(super) static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// The time between two plain lines about one task.
const LINE_INTERVAL: Duration = Duration::from_secs(5);

/// One piece of work that is under way.
#[derive(Clone, Debug)]
struct Task {
    /// The label tells the task from the others, as in "desk: loading".
    label: String,
    done_bytes: u64,
    /// This is 0 when the work has no known size.
    total_bytes: u64,
}

impl Task {
    fn new(prefix: &str, progress: Progress) -> Self {
        let Progress { activity, done_bytes, total_bytes } = progress;
        Self { label: format!("{prefix}{activity}"), done_bytes, total_bytes }
    }
}

/// Returns a callback that shows each node's progress in a load, until it is dropped.
pub fn load_progress() -> impl FnMut(LoadProgress) {
    let mut progress_display = ProgressDisplay::default();
    move |load| {
        let tasks = load
            .nodes
            .into_iter()
            .map(|node| Task::new(&format!("{}: ", node.node), node.progress.unwrap_or_default()));
        progress_display.show(&tasks.collect::<Vec<_>>());
    }
}

/// Returns a callback that shows this process's own work, until it is dropped.
pub fn local_progress() -> impl Fn(Progress) + Send + Sync {
    let progress_display = Mutex::new(ProgressDisplay::default());
    move |progress| {
        progress_display
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .show(&[Task::new("", progress)]);
    }
}

/// Shows the tasks that are under way. Its bars vanish when it is dropped.
#[derive(Default)]
struct ProgressDisplay {
    bars: BTreeMap<String, ProgressBar>,
    lines: Lines,
}

impl ProgressDisplay {
    /// Shows these tasks in place of the previous ones.
    fn show(&mut self, tasks: &[Task]) {
        if BARS.is_hidden() {
            for line in self.lines.due(tasks, Instant::now()) {
                note(line);
            }
            return;
        }
        self.bars.retain(|label, _| tasks.iter().any(|task| task.label == *label));
        for task in tasks {
            let bar = self.bars.entry(task.label.clone()).or_insert_with(|| new_bar(task));
            if bar.length() != Some(task.total_bytes) {
                bar.set_style(style(task));
                bar.set_length(task.total_bytes);
            }
            bar.set_position(task.done_bytes);
        }
    }
}

fn new_bar(task: &Task) -> ProgressBar {
    let bar = BARS.add(ProgressBar::no_length().with_style(style(task)));
    bar.set_message(text::line(&task.label));
    bar.enable_steady_tick(Duration::from_millis(120));
    bar
}

fn style(task: &Task) -> ProgressStyle {
    let template = match task.total_bytes {
        0 => "{spinner} {msg}",
        _ => "{spinner} {msg} [{wide_bar}] {bytes} of {total_bytes}, {eta} left",
    };
    ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> ")
}

/// Chooses the plain lines: one when a task starts, then one each interval.
#[derive(Default)]
struct Lines {
    last_printed: BTreeMap<String, Instant>,
}

impl Lines {
    fn due(&mut self, tasks: &[Task], now: Instant) -> Vec<String> {
        self.last_printed.retain(|label, _| tasks.iter().any(|task| task.label == *label));
        let mut lines = Vec::new();
        for task in tasks {
            if self
                .last_printed
                .get(&task.label)
                .is_some_and(|&printed| now < printed + LINE_INTERVAL)
            {
                continue;
            }
            self.last_printed.insert(task.label.clone(), now);
            let label = text::line(&task.label);
            lines.push(match task.total_bytes {
                0 => label,
                total => {
                    format!("{label}, {} of {}", text::bytes(task.done_bytes), text::bytes(total))
                }
            });
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn task(label: &str, done_mib: u64) -> Task {
        Task { label: label.into(), done_bytes: done_mib << 20, total_bytes: 100 << 20 }
    }

    #[test]
    fn a_log_gets_a_line_when_a_task_starts_and_then_one_each_interval() {
        let mut lines = Lines::default();
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        assert_eq!(lines.due(&[task("a", 1)], at(0)), ["a, 1.0 MiB of 100.0 MiB"]);
        assert_eq!(lines.due(&[task("a", 2), task("b", 3)], at(1)), ["b, 3.0 MiB of 100.0 MiB"]);
        assert_eq!(lines.due(&[task("a", 4), task("b", 5)], at(5)), ["a, 4.0 MiB of 100.0 MiB"]);
    }

    #[test]
    fn work_of_no_known_size_has_only_its_label() {
        let tasks = [Task { label: "measuring".into(), done_bytes: 0, total_bytes: 0 }];
        assert_eq!(Lines::default().due(&tasks, Instant::now()), ["measuring"]);
    }
}
