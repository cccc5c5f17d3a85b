//! Where a weight's rows are in a tensor.

use std::ops::Range;
use std::sync::Arc;

use covey_backend::WeightShape;
use covey_formats::{BlockType, FormatError, TensorInfo, TensorSource, dequantize, quantize};

/// A view of some rows of a tensor: all of them, one expert of a stack, or one part of a fused
/// weight.
#[derive(Clone, Debug)]
pub struct Matrix {
    /// The tensor that has the rows.
    pub tensor: TensorInfo,
    /// The bias, with a value for each of the tensor's rows.
    pub bias: Option<TensorInfo>,
    /// The type and size of the view.
    pub shape: WeightShape,
    /// The view's first row, counted over all of the tensor's outer dimensions.
    first_row: usize,
    /// The rows come in runs of this many, which start `stride` rows apart.
    run: usize,
    stride: usize,
    /// The number of rows from one matrix of a stack to the next.
    stack_rows: usize,
    /// The type and size of the rows in the file, if the matrix is their transpose.
    transpose_of: Option<WeightShape>,
    /// The ranges of those rows that one rank holds, if it does not hold them all.
    picked: Option<Arc<[Range<usize>]>>,
}

impl Matrix {
    /// Views the first `rows` of a tensor, which may be a stack of such matrices.
    pub(crate) fn new(
        tensor: TensorInfo,
        bias: Option<TensorInfo>,
        rows: usize,
        columns: usize,
    ) -> Self {
        let shape = WeightShape { ty: tensor.ty, rows, columns };
        Self {
            tensor,
            bias,
            shape,
            first_row: 0,
            run: rows,
            stride: rows,
            stack_rows: rows,
            transpose_of: None,
            picked: None,
        }
    }

    /// Treats the rows as a stack of `count` equal matrices, and returns the first.
    pub(crate) fn into_stack(self, count: usize) -> Self {
        Self::new(self.tensor, self.bias, self.shape.rows / count, self.shape.columns)
    }

    /// Returns the transpose, which is computed as it is read. Blocks run along rows, so quantized
    /// values become f16. The result has no bias, and cannot be split.
    pub(crate) fn transposed(self) -> Self {
        let WeightShape { ty, rows, columns } = self.shape;
        let ty = if ty.block_len() == 1 { ty } else { BlockType::F16 };
        let shape = WeightShape { ty, rows: columns, columns: rows };
        Self { shape, bias: None, transpose_of: Some(self.shape), ..self }
    }

    /// The type and size of the rows as the file stores them.
    fn stored(&self) -> WeightShape {
        self.transpose_of.unwrap_or(self.shape)
    }

    /// Splits a fused weight. The rows are cut into `runs` equal runs (such as heads), and each run
    /// into parts of these sizes. Each result has one part of every run.
    pub(crate) fn split<const N: usize>(&self, runs: usize, sizes: [usize; N]) -> [Self; N] {
        let stride = self.shape.rows / runs;
        let mut next = self.first_row;
        sizes.map(|run| {
            let first_row = next;
            let shape = WeightShape { rows: runs * run, ..self.shape };
            next += run;
            Self { shape, first_row, run, stride, ..self.clone() }
        })
    }

    /// Returns the same view of the matrix at `index` in the stack.
    pub fn nth(&self, index: usize) -> Self {
        Self { first_row: self.first_row + index * self.stack_rows, ..self.clone() }
    }

    /// Views only some ranges of the rows, in this matrix and in the others of its stack.
    pub(super) fn pick(&self, ranges: Vec<Range<usize>>) -> Self {
        let shape = WeightShape { rows: ranges.iter().map(Range::len).sum(), ..self.shape };
        let picked = (shape != self.shape).then(|| ranges.into());
        Self { shape, picked, ..self.clone() }
    }

    /// Returns the place of one of the view's rows among the rows that it was picked from, and how
    /// many of the view's rows lie together from there on.
    fn unpicked(&self, mut row: usize) -> (usize, usize) {
        for range in self.picked.iter().flat_map(|ranges| ranges.iter()) {
            if row < range.len() {
                return (range.start + row, range.len() - row);
            }
            row -= range.len();
        }
        (row, usize::MAX)
    }

    /// Cuts each row of a table into `parts` equal parts of whole blocks, and views one of them.
    pub(crate) fn column_part(&self, part: usize, parts: usize) -> Self {
        let shape = WeightShape { columns: self.shape.columns / parts, ..self.shape };
        Self { shape, first_row: part, run: 1, stride: parts, ..self.clone() }
    }

    /// The size of the view's rows, in the type in which they are read.
    pub fn file_bytes(&self) -> u64 {
        self.shape.rows as u64 * self.shape.row_bytes() as u64
    }

    /// Maps some of the view's rows to runs of the tensor's rows.
    pub fn runs(&self, mut rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let (row, together) = self.unpicked(rows.start);
            let run = row / self.run;
            let within = row % self.run;
            let start = self.first_row + run * self.stride + within;
            let len = rows.len().min(self.run - within).min(together);
            rows.start += len;
            (len > 0).then_some(start..start + len)
        })
    }

    /// Tells the source that all rows will soon be read.
    pub(crate) fn prefetch(&self, source: &dyn TensorSource) {
        for bytes in self.byte_runs() {
            source.prefetch(&self.tensor, bytes);
        }
    }

    /// Maps all of the view's rows to runs of the tensor's bytes.
    pub(super) fn byte_runs(&self) -> impl Iterator<Item = Range<u64>> {
        let row_bytes = self.stored().row_bytes() as u64;
        let runs = self.runs(0..self.stored().rows);
        runs.map(move |run| run.start as u64 * row_bytes..run.end as u64 * row_bytes)
    }

    /// Fills `out` with some of the view's rows, in the type of [`shape`](Self::shape).
    pub(crate) fn read(
        &self,
        source: &dyn TensorSource,
        rows: Range<usize>,
        out: &mut [u8],
    ) -> Result<(), FormatError> {
        let Some(stored) = self.transpose_of else { return self.read_stored(source, rows, out) };
        let mut bytes = vec![0; stored.rows * stored.row_bytes()];
        self.read_stored(source, 0..stored.rows, &mut bytes)?;
        let mut values = vec![0.0; stored.rows * stored.columns];
        dequantize(stored.ty, &bytes, &mut values).map_err(std::io::Error::other)?;
        let column = |index: usize| values[index..].iter().step_by(stored.columns).copied();
        let columns: Vec<_> = rows.flat_map(column).collect();
        bytes.clear();
        quantize(self.shape.ty, &columns, &mut bytes).map_err(std::io::Error::other)?;
        out.copy_from_slice(&bytes);
        Ok(())
    }

    fn read_stored(
        &self,
        source: &dyn TensorSource,
        rows: Range<usize>,
        mut out: &mut [u8],
    ) -> Result<(), FormatError> {
        let row_bytes = self.stored().row_bytes();
        for run in self.runs(rows) {
            let (piece, rest) = out.split_at_mut(run.len() * row_bytes);
            source.read(&self.tensor, run.start as u64 * row_bytes as u64, piece)?;
            out = rest;
        }
        Ok(())
    }
}

/// One of a layer's matrices, which stands for all those of its stack (such as every expert's
/// gate).
#[derive(Clone, Copy, Debug)]
pub struct MatrixUse<'a> {
    /// The first matrix of the stack.
    pub matrix: &'a Matrix,
    /// The number of such matrices that the layer holds.
    pub held: usize,
    /// The number of them that one token passes through.
    pub read: usize,
}

impl<'a> MatrixUse<'a> {
    pub(super) fn once(matrix: &'a Matrix) -> Self {
        Self { matrix, held: 1, read: 1 }
    }
}
