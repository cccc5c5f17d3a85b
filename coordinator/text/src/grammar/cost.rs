//! What a grammar costs. Memory is asked for before it is taken, and work past a bound is refused.

/// The memory that a piece of work may take.
pub trait Allowance: Send + Sync {
    /// Asks to hold `bytes` in all. After a refusal the work must stop.
    fn cover(&self, bytes: usize) -> bool;
}

impl<F: Fn(usize) -> bool + Send + Sync> Allowance for F {
    fn cover(&self, bytes: usize) -> bool {
        self(bytes)
    }
}

/// A step of rewriting a schema makes about one JSON value, of this size.
const BYTES_PER_STEP: usize = 256;

/// The most steps that all schemas of one request may take.
const MAX_STEPS: usize = 400_000;

/// The most memory that one grammar may take to compile. This bounds its time too, which follows
/// its memory.
const MAX_COMPILE_BYTES: usize = 128 << 20;

/// These estimate the compiler's peak memory: a fixed part, a part for each byte of the source, and
/// a part for each rule, alternative and member.
const BASE_COMPILE_BYTES: usize = 512 << 10;
const COMPILE_BYTES_PER_BYTE: usize = 96;
const COMPILE_BYTES_PER_ITEM: usize = 3072;

/// A numeric bound becomes rules or an expression for each of its digits. Each entry is the text
/// that precedes such a bound in a grammar, and the memory for one digit.
const BOUNDS: [(&str, usize); 5] = [
    ("Items\":", 20 << 10),
    ("Properties\":", 20 << 10),
    (") {", 20 << 10),
    ("imum\":", 1 << 10),
    ("multipleOf\":", 1 << 10),
];

pub(crate) const OUT_OF_MEMORY: &str = "the node has no memory to spare for the schema";

/// An upper estimate of the memory that compiling a grammar takes.
pub fn compile_bytes(lark: &str) -> usize {
    BASE_COMPILE_BYTES + added_compile_bytes(lark)
}

pub(super) fn added_compile_bytes(source: &str) -> usize {
    let items = source.bytes().filter(|byte| b"\n|,{".contains(byte)).count();
    let is_numeric = |byte: &u8| byte.is_ascii_digit() || b"-.,".contains(byte);
    let bound_bytes = BOUNDS.map(|(lead, digit_bytes)| {
        let digits = |rest: &str| rest.bytes().take_while(is_numeric).count();
        digit_bytes * source.split(lead).skip(1).map(digits).sum::<usize>()
    });
    source.len() * COMPILE_BYTES_PER_BYTE
        + items * COMPILE_BYTES_PER_ITEM
        + bound_bytes.iter().sum::<usize>()
}

pub(super) fn check_compile_bytes(bytes: usize) -> Result<(), String> {
    if bytes <= MAX_COMPILE_BYTES {
        return Ok(());
    }
    let mebibytes = MAX_COMPILE_BYTES >> 20;
    Err(format!("its grammar would take over {mebibytes} MiB to compile; make it smaller"))
}

/// Counts the work on one request's schemas.
pub(super) struct CostMeter<'a> {
    allowance: &'a dyn Allowance,
    steps: usize,
    covered_bytes: usize,
    is_refused: bool,
}

impl<'a> CostMeter<'a> {
    pub fn new(allowance: &'a dyn Allowance) -> Self {
        Self { allowance, steps: 0, covered_bytes: 0, is_refused: false }
    }

    pub fn spend(&mut self, steps: usize) -> Result<(), String> {
        self.steps = self.steps.saturating_add(steps);
        if self.steps > MAX_STEPS {
            return Err(
                "it is too large, or has too many `anyOf` and `allOf` inside one another; \
                simplify it"
                    .into(),
            );
        }
        if self.steps * BYTES_PER_STEP <= self.covered_bytes {
            return Ok(());
        }
        // Work that is refused starts again with what it asked for, so the requests grow in leaps.
        self.cover(self.steps * BYTES_PER_STEP)
    }

    /// Asks for `bytes` in addition to what the steps so far have taken.
    pub fn cover(&mut self, bytes: usize) -> Result<(), String> {
        self.covered_bytes = self.covered_bytes.max(self.steps * BYTES_PER_STEP + bytes);
        self.is_refused = self.is_refused || !self.allowance.cover(self.covered_bytes);
        if self.is_refused { Err(OUT_OF_MEMORY.into()) } else { Ok(()) }
    }
}
