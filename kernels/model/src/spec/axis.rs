//! How the rows of a matrix, which are the columns of its product, are cut among ranks.

use std::ops::Range;

use covey_backend::arithmetic::BLOCK;

use super::matrix::Matrix;
use super::shares::{Rank, Units};

/// A dimension that is cut among ranks. It is one or more sections, and a rank holds the same
/// pieces of each, as it holds the same heads of queries, keys and values.
#[derive(Clone, Debug)]
pub(crate) struct Axis {
    pub units: Units,
    sections: Vec<Section>,
}

#[derive(Clone, Copy, Debug)]
struct Section {
    len: usize,
    /// The length of a piece. The section's last piece may be shorter.
    piece_len: usize,
}

/// Some of the columns of a row, in the order in which they are picked.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Columns {
    /// The number of columns that they are picked from.
    pub width: usize,
    pub runs: Vec<Range<usize>>,
}

impl Axis {
    /// Cuts a matrix's rows in blocks, so that each rank's outputs are whole int8 blocks and its
    /// weights are whole panels.
    pub fn rows(matrix: &Matrix) -> Self {
        let len = matrix.shape.rows;
        let sections = vec![Section { len, piece_len: BLOCK }];
        Self { units: Units::each(len.div_ceil(BLOCK)), sections }
    }

    /// Cuts a matrix's rows if `is_split`. Otherwise they are one piece, which every rank holds.
    pub fn rows_if(is_split: bool, matrix: &Matrix) -> Self {
        if is_split { Self::rows(matrix) } else { Self::heads(Units::each(1), [matrix.shape.rows]) }
    }

    /// Cuts between heads. There is a section for each of the heads' sizes.
    pub fn heads(units: Units, sizes: impl IntoIterator<Item = usize>) -> Self {
        let section = |piece_len| Section { len: units.pieces() * piece_len, piece_len };
        Self { units, sections: sizes.into_iter().map(section).collect() }
    }

    /// The length of the whole dimension.
    pub fn width(&self) -> usize {
        self.sections.iter().map(|section| section.len).sum()
    }

    /// The length of one piece, over all sections.
    pub fn piece_len(&self) -> usize {
        self.sections.iter().map(|section| section.piece_len.min(section.len)).sum()
    }

    /// Whether every cut falls between two blocks, whatever the shares.
    pub fn is_in_blocks(&self) -> bool {
        let mut lens = self.sections.iter().flat_map(|section| [section.len, section.piece_len]);
        lens.all(|len| len.is_multiple_of(BLOCK))
    }

    /// The columns that a rank computes.
    pub fn held(&self, rank: &Rank) -> Columns {
        let pieces = self.units.held(rank);
        let mut columns = Columns::default();
        for &Section { len, piece_len } in &self.sections {
            let edge = |piece: usize| columns.width + len.min(piece * piece_len);
            columns.push(edge(pieces.start)..edge(pieces.end));
            columns.width += len;
        }
        columns
    }
}

impl Columns {
    /// Picks the listed heads from a row of `count` heads of `size` columns each.
    pub fn of_heads(heads: impl Iterator<Item = usize>, count: usize, size: usize) -> Self {
        let mut columns = Self { width: count * size, runs: Vec::new() };
        for head in heads {
            columns.push(head * size..(head + 1) * size);
        }
        columns
    }

    fn push(&mut self, run: Range<usize>) {
        match self.runs.last_mut() {
            Some(last) if last.end == run.start => last.end = run.end,
            _ => self.runs.push(run),
        }
    }

    /// The number of columns that are picked.
    pub fn count(&self) -> usize {
        self.runs.iter().map(Range::len).sum()
    }

    /// Whether picking leaves a row as it is.
    pub fn is_whole(&self) -> bool {
        matches!(&self.runs[..], [run] if run.len() == self.width)
    }

    /// Replaces `picked` with these columns of each row of `values`.
    pub fn pick(&self, values: &[f32], picked: &mut Vec<f32>) {
        picked.clear();
        for row in values.chunks(self.width) {
            for run in &self.runs {
                picked.extend_from_slice(&row[run.clone()]);
            }
        }
    }
}
