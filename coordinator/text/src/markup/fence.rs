//! Follows Markdown's code fences, inside which a marker is only text.

/// The fewest backticks or tildes that make a fence. Fewer are inline code, or a strike-through.
const MIN_LENGTH: usize = 3;

/// Only a line's two ends say whether it is a fence, so a longer line loses its middle.
const MAX_LINE_BYTES: usize = 512;

#[derive(Debug, Clone, Copy)]
struct Opening {
    letter: char,
    length: usize,
    /// Models also begin a block after other text, as in "Run this: ```sh". That is no fence and
    /// hides nothing, but its closing line must not be taken for an opening.
    is_real: bool,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Fence {
    /// The block that was open before the current line.
    opening: Option<Opening>,
    line: String,
}

impl Fence {
    pub fn push(&mut self, c: char) {
        if c == '\n' {
            self.opening = self.after_line();
            return self.line.clear();
        }
        self.line.push(c);
        if self.line.len() > MAX_LINE_BYTES {
            let start = self.line.floor_char_boundary(MAX_LINE_BYTES / 4);
            let end = self.line.floor_char_boundary(3 * MAX_LINE_BYTES / 4);
            self.line.drain(start..end);
        }
    }

    pub fn is_open(&self) -> bool {
        self.after_line().is_some_and(|opening| opening.is_real)
    }

    /// The block that would be open if the line ended here.
    fn after_line(&self) -> Option<Opening> {
        let line = self.line.trim();
        match self.opening {
            Some(opening) if opening.is_closed_by(line) => None,
            Some(opening) if opening.is_real => Some(opening),
            loose => Opening::real(line).or(loose).or_else(|| Opening::loose(line)),
        }
    }
}

impl Opening {
    /// Reads a real fence, which begins its line apart from the markers of a list or a quotation.
    fn real(line: &str) -> Option<Self> {
        let is_mark = |word: &str| {
            let number = word.strip_suffix(['.', ')']);
            matches!(word, "" | "-" | "*" | "+" | ">")
                || number.is_some_and(|n| n.parse::<u32>().is_ok())
        };
        let (marks, fence) = line.split_at(line.find(['`', '~'])?);
        let letter = fence.chars().next()?;
        let info = fence.trim_start_matches(letter);
        let length = fence.len() - info.len();
        let is_inline_code = letter == '`' && info.contains('`');
        let is_fence = length >= MIN_LENGTH && !is_inline_code && marks.split(' ').all(is_mark);
        is_fence.then_some(Self { letter, length, is_real: true })
    }

    fn loose(line: &str) -> Option<Self> {
        let (before, language) = line.split_once("```")?;
        let is_named = !language.is_empty() && language.chars().all(char::is_alphanumeric);
        let is_announced = language.is_empty() && before.trim_end().ends_with(':');
        (is_named || is_announced).then_some(Self {
            letter: '`',
            length: MIN_LENGTH,
            is_real: false,
        })
    }

    /// Models also put the closing backticks right at the end of the last line of code.
    fn is_closed_by(self, line: &str) -> bool {
        let before = line.trim_end_matches(self.letter);
        let is_alone = before.trim_matches(['>', ' ']).is_empty();
        let ends_code = self.letter == '`' && !before.ends_with(' ') && !before.contains("```");
        line.len() - before.len() >= self.length && (is_alone || ends_code)
    }
}
