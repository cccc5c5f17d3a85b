//! Paged attention, computed in *parts* that are then merged, as in Flash-Decoding. Each segment of
//! each pool gives one part, or several if the queries alone would leave the device idle.

use covey_backend::{Attention, Batch, PAGE_TOKENS, Packed};

use crate::buffer::Buffer;
use crate::command::{Cost, Dispatch, params};
use crate::kernel::{Kernel, THREADS};
use crate::kv::{Pool, Segment};
use crate::recorder::Recorder;

/// Pages are split among workgroups until there are about this many.
const WANTED_WORKGROUPS: usize = 256;

/// The number of queries that a workgroup takes. The smaller number is used if no sequence has more
/// for a KV head, as in most decoding.
const FEW_QUERIES: usize = 4;
const MANY_QUERIES: usize = 8;

/// What one layer's attention reads.
pub(crate) struct Sources<'a> {
    pub batch: &'a Batch,
    pub queries: &'a Buffer,
    pub exact: &'a Pool,
    pub packed: Option<Packed<'a, &'a Pool>>,
    pub sinks: Option<&'a Buffer>,
}

impl Recorder {
    pub fn attention(
        &mut self,
        attention: Attention,
        sources: &Sources<'_>,
        partials: &mut Buffer,
        output: &mut Buffer,
    ) {
        let &Sources { batch, queries, exact, sinks, .. } = sources;
        let heads = attention.heads;
        let rows = batch.rows();
        let head_size = exact.head_size;
        assert_eq!((queries.rows, queries.columns), (rows, heads * head_size), "shapes differ");
        let group = heads / exact.heads;
        let are_few = batch.spans().all(|span| span.rows.len() * group <= FEW_QUERIES);
        let bundle_queries = if are_few { FEW_QUERIES } else { MANY_QUERIES };
        let (bundles, count) = self.bundles(sources, group, bundle_queries);
        let seen = batch.positions().map(|at| attention.visible(at).len()).max().unwrap_or(1);
        let most_splits = (WANTED_WORKGROUPS / (count * exact.heads).max(1)).max(1);
        let splits = most_splits.min(seen.div_ceil(PAGE_TOKENS));

        let pools =
            || [exact].into_iter().chain(sources.packed.as_ref().map(|packed| packed.pages));
        let segments: usize = pools().map(|pool| pool.segments().len()).sum();
        // The buffer has room for the most splits, so that a longer context allocates nothing.
        let room = (rows * heads).max(WANTED_WORKGROUPS * MANY_QUERIES);
        self.reshape(partials, segments * room, head_size + 4);
        let cost = cost(attention, sources, segments);
        let each = pools().flat_map(|pool| pool.segments().map(|segment| (pool.cache, segment)));
        for (index, (cache, Segment { memory: segment, first_page, pages })) in each.enumerate() {
            self.dispatch(Dispatch {
                kernel: Kernel::Attention { cache, head_size, queries: bundle_queries },
                inputs: &[queries.memory(), Some(segment)],
                outputs: &[partials.memory()],
                params: params![
                    bundles,
                    first_page,
                    pages,
                    exact.heads,
                    heads,
                    rows,
                    index * splits,
                    splits,
                    attention.window.unwrap_or(usize::MAX),
                    sources.packed.is_some(),
                    attention.scale,
                    attention.soft_cap.unwrap_or(0.0),
                ],
                workgroups: [exact.heads, count, splits],
                cost,
            });
        }
        self.reshape(output, rows, heads * head_size);
        let head_quads = head_size / 4;
        let parts = segments * splits;
        self.with_codes(output, |recorder, codes, blocks| {
            recorder.dispatch(Dispatch {
                kernel: Kernel::AttentionMerge,
                inputs: &[partials.memory(), sinks.and_then(Buffer::memory)],
                outputs: &[codes, output.memory()],
                params: params![rows, heads, head_quads, parts, sinks.is_some(), blocks],
                workgroups: [(heads * head_quads).div_ceil(THREADS), rows, 1],
                cost: Cost { bytes: (parts + 1) * output.bytes() as usize, multiplications: 0 },
            });
        });
    }

    /// Groups each span's queries into bundles, one for each workgroup. Returns the table of
    /// bundles and their number. `group` query heads share a KV head.
    fn bundles(
        &mut self,
        Sources { batch, packed, .. }: &Sources<'_>,
        group: usize,
        bundle_queries: usize,
    ) -> (u32, usize) {
        let mut pages_of = |batch: &Batch| {
            self.table(&batch.spans().flat_map(|span| span.pages).copied().collect::<Vec<_>>())
        };
        let mut pages =
            [pages_of(batch), packed.as_ref().map_or(0, |packed| pages_of(packed.batch))];
        let mut bundles = Vec::new();
        for span in batch.spans() {
            let queries = span.rows.len() * group;
            for first in (0..queries).step_by(bundle_queries) {
                let count = bundle_queries.min(queries - first);
                let fields =
                    [span.rows.start, span.position, first, count].map(|value| value as u32);
                bundles.extend(fields.into_iter().chain(pages));
            }
            pages = pages.map(|start| start + span.pages.len() as u32);
        }
        (self.table(&bundles), bundles.len() / 6)
    }
}

/// Returns the average cost of one segment's share of a layer's attention.
fn cost(attention: Attention, Sources { batch, exact, .. }: &Sources<'_>, segments: usize) -> Cost {
    let seen = |position| attention.visible(position).len();
    let pairs: usize = batch.positions().map(seen).sum();
    let tokens: usize = batch.spans().map(|span| seen(span.position) + span.rows.len() - 1).sum();
    Cost {
        bytes: tokens * exact.page_bytes as usize / PAGE_TOKENS / segments,
        multiplications: 2 * pairs * attention.heads * exact.head_size / segments,
    }
}
