//! Paged attention, in *parts* that are then merged. Each shard of each pool gives a part, or several
//! when the queries alone would leave the device idle.

use covey_backend::{Attention, Batch, PAGE_TOKENS, Packed};

use crate::buffer::Buffer;
use crate::kernel::{Kernel, THREADS};
use crate::kv::Pool;
use crate::recorder::{Cost, Dispatch, Recorder, params};

/// Pages are shared out until there are about this many workgroups.
const WANTED_WORKGROUPS: usize = 256;

/// The queries of a workgroup: few where no sequence has more for a KV head, as in most decoding.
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

        let pools = || [exact].into_iter().chain(sources.packed.as_ref().map(|it| it.pages));
        let shards: usize = pools().map(|pool| pool.shards().len()).sum();
        // Room for the most splits, so that a longer context makes no new buffer.
        let room = (rows * heads).max(WANTED_WORKGROUPS * MANY_QUERIES);
        self.reshape(partials, shards * room, head_size + 4);
        let cost = cost(attention, sources, shards);
        let each = pools().flat_map(|pool| pool.shards().map(|shard| (pool.cache, shard)));
        for (index, (cache, (shard, first_page, pages))) in each.enumerate() {
            self.dispatch(Dispatch {
                kernel: Kernel::Attend { cache, head_size, queries: bundle_queries },
                inputs: &[queries.block(), Some(shard)],
                outputs: &[partials.block()],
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
        let parts = shards * splits;
        self.with_codes(output, |recorder, codes, blocks| {
            recorder.dispatch(Dispatch {
                kernel: Kernel::Merge,
                inputs: &[partials.block(), sinks.and_then(Buffer::block)],
                outputs: &[codes, output.block()],
                params: params![rows, heads, head_quads, parts, sinks.is_some(), blocks],
                workgroups: [(heads * head_quads).div_ceil(THREADS), rows, 1],
                cost: Cost { bytes: (parts + 1) * output.bytes() as usize, multiplications: 0 },
            });
        });
    }

    /// The table of every span's queries in bundles, and their number. `group` heads share a KV head.
    fn bundles(
        &mut self,
        Sources { batch, packed, .. }: &Sources<'_>,
        group: usize,
        bundle_queries: usize,
    ) -> (u32, usize) {
        let mut pages_of = |batch: &Batch| {
            self.table(&batch.spans().flat_map(|span| span.pages).copied().collect::<Vec<_>>())
        };
        let mut pages = [pages_of(batch), packed.as_ref().map_or(0, |it| pages_of(it.batch))];
        let mut bundles = Vec::new();
        for span in batch.spans() {
            let queries = span.rows.len() * group;
            for first in (0..queries).step_by(bundle_queries) {
                let count = bundle_queries.min(queries - first);
                let own = [span.rows.start, span.position, first, count].map(|it| it as u32);
                bundles.extend(own.into_iter().chain(pages));
            }
            pages = pages.map(|start| start + span.pages.len() as u32);
        }
        (self.table(&bundles), bundles.len() / 6)
    }
}

/// What each of so many shards adds to a layer's attention, on average.
fn cost(attention: Attention, Sources { batch, exact, .. }: &Sources<'_>, shards: usize) -> Cost {
    let seen = |position| attention.visible(position).len();
    let pairs: usize = batch.positions().map(seen).sum();
    let tokens: usize = batch.spans().map(|span| seen(span.position) + span.rows.len() - 1).sum();
    Cost {
        bytes: tokens * exact.page_bytes as usize / PAGE_TOKENS / shards,
        multiplications: 2 * pairs * attention.heads * exact.head_size / shards,
    }
}
