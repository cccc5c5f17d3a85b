//! The end of an output, which settles everything that was waiting for more text.

use std::mem::take;

use super::{OutputParser, State};
use crate::markup::tentative::{Part, TentativeCalls};
use crate::markup::{Ending, Parsed, ToolFormat};

impl OutputParser {
    /// Ends the text. If a limit cut it short, an unfinished call is left so; if the model ended
    /// it, such a call is malformed, and comes back as text.
    pub fn finish(&mut self, was_cut: bool) -> Vec<Parsed> {
        while self.stop_string().is_none() && self.settle_call(was_cut) {
            self.read_unread();
        }
        let is_text = match self.state {
            State::Prose => true,
            State::Header => !self.held.contains("<|"),
            State::Between | State::Call { .. } => false,
        };
        let rest = take(&mut self.held);
        if is_text {
            self.write(&rest);
        }
        match self.tentative.take() {
            Some(tentative) if was_cut => self.write(&tentative.into_text()),
            Some(tentative) => self.make_calls(tentative),
            None => {}
        }
        self.output.finish(is_text && !self.in_reasoning);
        self.output.take_events()
    }

    /// Deals with a call that the text ends in, and says whether some text must be read again.
    fn settle_call(&mut self, was_cut: bool) -> bool {
        let is_bare = self.format().is_some_and(ToolFormat::is_bare);
        match &mut self.state {
            State::Call { reader, .. } if !was_cut => {
                let progress = reader.finish();
                self.follow_call(progress);
            }
            State::Call { sent: 1.., .. } => {
                self.output.end_call(Ending::Cut);
                self.call_text.clear();
                self.state = State::Between;
            }
            State::Call { .. } if is_bare || self.in_reasoning => self.abandon_call(),
            State::Between if !self.call_text.is_empty() && (!was_cut || self.in_reasoning) => {
                self.call_text += &take(&mut self.held);
                self.abandon_call();
            }
            _ => return false,
        }
        true
    }

    /// Emits the calls of reasoning that was never closed. The first call is taken to have ended
    /// it.
    fn make_calls(&mut self, tentative: TentativeCalls) {
        self.in_reasoning = false;
        self.output.pass_marker();
        for part in tentative.into_parts() {
            match part {
                _ if self.stop_string().is_some() => break,
                Part::Prose(text) => self.write(&text),
                Part::Call { name, arguments } => {
                    self.output.begin_call(&name);
                    self.output.arguments(&arguments);
                    self.output.end_call(Ending::Complete);
                }
            }
        }
    }
}
