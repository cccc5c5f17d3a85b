//! A tensor group gives the bits of one rank.

use std::ops::Range;

use covey_cache::BlockRef;
use covey_formats::{BlockType, FormatError, Header, TensorInfo};

use super::group::{Group, Member, full_layout, run_stages};
use super::*;
use crate::spec::Extent;

const SHARES: [&[u32]; 6] =
    [&[1, 1], &[5, 2], &[1, 1, 1], &[1, 4, 2], &[1, 1, 1, 1, 1], &[1, 9, 3, 1, 5]];

/// The first sequence is this long before it is read out, so that packed pages are read.
const PROMPT: usize = 3 * PAGE_TOKENS + 9;

struct Case {
    name: String,
    model: Arc<dyn TensorSource>,
    layers: usize,
    ty: KvType,
}

impl Case {
    fn new(name: String, model: Arc<dyn TensorSource>, ty: &str) -> Self {
        let layers = Spec::from_header(model.header()).unwrap().layers.len();
        Self { name, model, layers, ty: ty.parse().unwrap() }
    }

    /// Each family in floats with heads that are less than a block, and quantized with whole blocks.
    /// The last case is a delta net with enough key heads for every rank.
    fn all() -> impl Iterator<Item = Self> {
        let families = Synthetic::every_family().flat_map(|recipe| {
            let name = recipe.family.model_type;
            let narrow = Synthetic { weights: BlockType::F16, ..recipe };
            let wide = Synthetic { hidden_size: 192, heads: 6, inner_size: 160, ..recipe };
            // A recipe that lists a RoPE factor for each pair must keep the size of its heads.
            let wide = if wide.header().is_ok() { wide } else { Synthetic { heads: 12, ..wide } };
            [
                Self::new(format!("narrow {name}"), build(&narrow), "f16"),
                Self::new(format!("wide {name}"), build(&wide), "kvarn4/q8_0"),
            ]
        });
        let is_recurrent = |recipe: &Synthetic| recipe.family.synthetic.contains("linear_num_key");
        let mut config = Synthetic::every_moe_family().find(is_recurrent).unwrap().config();
        config["linear_num_key_heads"] = 5.into();
        config["linear_num_value_heads"] = 10.into();
        config["linear_value_head_dim"] = 32.into();
        config["moe_intermediate_size"] = 96.into();
        config["num_experts"] = 70.into();
        let model = Arc::new(synthetic::random(config, BlockType::Q8_0.into()).unwrap());
        families.chain([Self::new("many key heads and experts".into(), model, "f16")])
    }

    fn group(&self, layers: Range<usize>, weights: &[u32]) -> Group {
        Group::new(|_| self.model.clone(), layers, weights, self.ty)
    }

    fn whole(&self, weights: &[u32]) -> [Group; 1] {
        [self.group(0..self.layers, weights)]
    }

    fn plain(&self) -> Vec<SpanResult> {
        converse(&mut self.whole(&[1]))
    }
}

fn tables(pages: &[u32], slot: u32, replayed: u32, undoable: u32) -> [BlockTable<'_>; 4] {
    let pages = BlockTable::pages(pages);
    let slots = BlockTable::Slots(Slots { from: slot, to: slot, replayed, undoable });
    [pages, slots, pages, pages]
}

fn sample(num_drafts: usize) -> Readout<'static> {
    let sampling = Sampling { temperature: 0.8, top_logprobs: Some(2), ..Sampling::default() };
    let sample = Some(Sample { num_drafts, mtp_drafts: 3, ..Sample::default() });
    Readout::Tokens(TokenReadout { sampling, scored: &[], sample })
}

const LONG_PAGES: [u32; 4] = [2, 0, 3, 1];

/// Prefills a long sequence, and then runs a batch that scores, pools, samples and has drafts.
fn start(stages: &mut [Group]) -> Vec<SpanResult> {
    let text = tokens(1, PROMPT + 17);
    let span = |rows: Range<usize>, tables, readout| Span {
        position: rows.start as u32,
        tokens: &text[rows],
        tables,
        readout,
        next_token: 7,
    };
    let long = tables(&LONG_PAGES, 0, 0, 0);
    let undoable = tables(&LONG_PAGES, 0, 0, 16);
    let others = [tables(&[4], 1, 0, 0), tables(&[5], 2, 0, 0), tables(&[6], 3, 0, 0)];
    let mut results = run_stages(stages, &[span(0..PROMPT, &long, Readout::Nothing)]);
    let batch = [
        span(0..9, &others[0], sample(0)),
        span(0..40, &others[1], Readout::Pooled { rows: 40 }),
        span(0..30, &others[2], Readout::score(&text[1..31], 2)),
        // The wrong drafts leave a last group of rows that is skipped.
        span(PROMPT..PROMPT + 17, &undoable, sample(16)),
    ];
    results.extend(run_stages(stages, &batch));
    results
}

/// Undoes all but two of the long sequence's drafts, and decodes from there.
fn go_on(stages: &mut [Group]) -> Vec<SpanResult> {
    let mut results = Vec::new();
    let mut token = 5;
    for (position, replayed) in (PROMPT as u32 + 3..).zip([2, 0, 0]) {
        let tables = &tables(&LONG_PAGES, 0, replayed, 0);
        let span = Span { position, tokens: &[token], tables, readout: sample(0), next_token: 0 };
        let result = run_stages(stages, &[span]).remove(0);
        token = result.sampled.as_ref().unwrap().id;
        results.push(result);
    }
    results
}

fn converse(stages: &mut [Group]) -> Vec<SpanResult> {
    [start(stages), go_on(stages)].concat()
}

#[test]
fn any_ranks_in_any_shares_give_the_bits_of_one() {
    let mut with_drafts = 0;
    for case in Case::all() {
        let plain = case.plain();
        with_drafts += usize::from(plain.iter().any(|result| result.drafts.len() == 3));
        for weights in SHARES {
            assert!(converse(&mut case.whole(weights)) == plain, "{}, {weights:?}", case.name);
        }
    }
    assert!(with_drafts > 0);
}

/// Takes every rank's pass to its next yield, and completes the gather if that is one.
fn turn(group: &mut Group, step: &Step<'_>, layer_limit: Option<usize>) -> Yield {
    let mut yielded = Yield::Done;
    let mut parts = Vec::new();
    for Member { executor, kv, pass } in &mut group.0 {
        yielded = executor.advance(kv, pass, layer_limit.unwrap_or(usize::MAX), |_| ()).unwrap();
        if yielded == Yield::Done && layer_limit.is_none() {
            yielded = executor.read_out(kv, step, pass).unwrap();
        }
        parts.extend(pass.outgoing().map(|part| (part.recipients, part.bytes.to_vec())));
    }
    if yielded == Yield::Gather {
        group.deliver(&parts, &mut |_, _, _| ()).unwrap();
    }
    yielded
}

#[test]
fn a_chunk_that_follows_another_as_closely_as_it_may_gives_the_same_bits() {
    let text = tokens(2, 20);
    let tables = &tables(&[0], 0, 0, 0);
    let chunks = [
        [Span { tokens: &text[..12], tables, next_token: text[12], ..Span::default() }],
        [Span { position: 12, tokens: &text[12..], tables, readout: sample(0), next_token: 0 }],
    ];
    let [first, second] = chunks.each_ref().map(|spans| Step { spans, ..Step::default() });
    for case in Case::all() {
        let [mut group] = case.whole(&[2, 1]);
        if !group.0[0].executor.allows_overlap() {
            continue;
        }
        let mut alone = case.whole(&[1]);
        let [_, plain] = chunks.each_ref().map(|spans| run_stages(&mut alone, spans));
        let mut parked = Vec::new();
        for Member { executor, kv, pass } in &mut group.0 {
            executor.begin(kv, &first, pass).unwrap();
            let mut other = ForwardPass::new(&**executor.backend());
            executor.begin(kv, &second, &mut other).unwrap();
            parked.push(other);
        }
        let mut switch = |group: &mut Group| {
            for (member, parked) in group.0.iter_mut().zip(&mut parked) {
                std::mem::swap(&mut member.pass, parked);
            }
        };
        while turn(&mut group, &first, None) != Yield::Done {
            let limit = group.0[0].pass.frontier();
            switch(&mut group);
            while turn(&mut group, &second, Some(limit)) == Yield::Gather {}
            switch(&mut group);
        }
        switch(&mut group);
        while turn(&mut group, &second, None) != Yield::Done {}
        let Member { executor, kv, pass } = &mut group.0[0];
        let plain = Output::Tokens(plain.into_iter().map(Ok).collect());
        assert!(executor.finish(kv, &second, pass).unwrap() == plain, "{}", case.name);
    }
}

/// A source that refuses to read outside some extents.
struct Fenced(Arc<dyn TensorSource>, Vec<Extent>);

impl TensorSource for Fenced {
    fn header(&self) -> &Header {
        self.0.header()
    }

    fn read(&self, tensor: &TensorInfo, offset: u64, out: &mut [u8]) -> Result<(), FormatError> {
        let covers = |extent: &Extent| {
            self.header().tensors[extent.tensor].name == tensor.name
                && extent.bytes.start <= offset
                && offset + out.len() as u64 <= extent.bytes.end
        };
        assert!(self.1.iter().any(covers), "{} is read at {offset}", tensor.name);
        self.0.read(tensor, offset, out)
    }
}

#[test]
fn groups_are_stages_of_a_pipeline_and_read_only_their_extents() {
    for case in Case::all() {
        let spec = Spec::from_header(case.model.header()).unwrap();
        let stage = |(layers, weights): (Range<usize>, &[u32])| {
            let fenced = |rank: &Rank| -> Arc<dyn TensorSource> {
                let extents = spec.rank_extents(case.model.header(), layers.clone(), rank);
                Arc::new(Fenced(case.model.clone(), extents))
            };
            Group::new(fenced, layers.clone(), weights, case.ty)
        };
        let last = case.layers - 1;
        let stages: [(_, &[u32]); 4] =
            [(0..1, &[1]), (1..2, &[2, 1, 2]), (2..last, &[1, 1]), (last..last + 1, &[1, 3])];
        assert!(converse(&mut stages.map(stage)) == case.plain(), "{}", case.name);
    }
}

#[test]
fn a_rank_fetches_its_share_of_a_model() {
    let model = synthetic::random(synthetic::llama_8b(), BlockType::Q4_0.into()).unwrap();
    let spec = Spec::from_header(model.header()).unwrap();
    let bytes = |rank: &Rank| -> f64 {
        let extents = spec.rank_extents(model.header(), 1..spec.layers.len(), rank);
        extents.iter().map(|extent| (extent.bytes.end - extent.bytes.start) as f64).sum()
    };
    for (rank, share) in Shares::new(vec![2, 5, 3]).unwrap().ranks().zip([0.2, 0.5, 0.3]) {
        let ratio = bytes(&rank) / (share * bytes(&Rank::default()));
        assert!((0.95..1.05).contains(&ratio), "{ratio}");
    }
}

#[test]
fn blocks_move_by_heads_between_different_shares() {
    for case in Case::all() {
        let [mut old, mut new] = [&[3, 1, 2][..], &[2, 3]].map(|weights| case.whole(weights));
        start(&mut old);
        for target in &mut new[0].0 {
            for layer in target.kv.cache_layers() {
                for head in target.kv.heads(layer) {
                    let source = old[0].0.iter().find(|old| old.kv.heads(layer).contains(&head));
                    move_head(source.unwrap(), target, layer, head);
                }
            }
        }
        assert!(go_on(&mut new) == go_on(&mut old), "{}", case.name);
    }
}

fn move_head(source: &Member, target: &mut Member, layer: usize, head: usize) {
    let backend = source.executor.backend();
    let beyond = source.kv.heads(layer).end;
    let groups = 0..full_layout().groups().len() as u32;
    for group in groups.filter(|&group| source.kv.head_bytes(layer, group) > 0) {
        for block in LONG_PAGES.map(|block| BlockRef { group, block }) {
            let mut bytes = Vec::new();
            let mut read = |heads| source.kv.read_heads(backend, layer, block, heads, &mut bytes);
            assert!(read(head..beyond + 1).is_err());
            read(head..head + 1).unwrap();
            assert_eq!(bytes.len(), target.kv.head_bytes(layer, group));
            let mut write =
                |bytes| target.kv.write_heads(backend, layer, block, head..head + 1, bytes);
            assert!(write(&bytes[1..]).is_err());
            write(&bytes).unwrap();
        }
    }
}

#[test]
fn a_store_inherits_no_state_of_other_heads() {
    let case = Case::new(String::new(), build(&Synthetic::dense()), "f16");
    let [Group(mut members)] = case.whole(&[1, 1]);
    let other = members.remove(1).kv;
    assert_eq!(members[0].kv.inherit(other), members[0].kv.cache_layers());
}

/// Runs one short step that drafts on three ranks, and lets `on_part` at every part.
fn run_short(case: &Case, on_part: &mut group::OnPart<'_>) -> Result<Vec<SpanResult>, RunError> {
    let tables = &tables(&[0], 0, 0, 0);
    let spans = &[Span { tokens: &[3, 1, 4], tables, readout: sample(0), ..Span::default() }];
    let [mut group] = case.whole(&[1, 2, 1]);
    Ok(group.run(&Step { spans, ..Step::default() }, on_part)?.1)
}

#[test]
fn a_part_of_the_wrong_length_or_rank_is_refused_and_changes_nothing() {
    for case in Case::all() {
        let mut spoil = |Member { executor, pass, .. }: &mut Member, from, part: &mut Vec<u8>| {
            let longer = [&part[..], &[0]].concat();
            let wrong = [&longer[..], &longer[2.min(longer.len() - 1)..]];
            for wrong in wrong.into_iter().filter(|wrong| wrong.len() != part.len()) {
                let refused = executor.receive(pass, from, wrong);
                assert!(matches!(refused, Err(RunError::Part(PartError::Length { .. }))));
            }
            for stranger in [executor.rank().index(), 3, usize::MAX] {
                let refused = executor.receive(pass, stranger, part);
                assert!(matches!(refused, Err(RunError::Part(PartError::NotAwaited(_)))));
            }
        };
        let plain = run_short(&case, &mut |_, _, _| ()).unwrap();
        assert!(run_short(&case, &mut spoil).unwrap() == plain, "{}", case.name);
    }
}

#[test]
fn an_impossible_choice_of_the_first_rank_is_an_error() {
    let has_mtp = |case: &Case| Spec::from_header(case.model.header()).unwrap().mtp.is_some();
    let case = Case::all().find(has_mtp).unwrap();
    // The parts of these lengths are the three tokens with the row that drafts, and one draft.
    for (len, word) in [(16, 0), (16, 3), (4, 0)] {
        let result = run_short(&case, &mut |_, _, part| {
            if part.len() == len {
                part[4 * word..][..4].copy_from_slice(&VOCABULARY_SIZE.to_le_bytes());
            }
        });
        assert!(matches!(result, Err(RunError::Part(PartError::Choice))), "{len}, {word}");
    }
}

#[test]
fn a_group_that_the_model_cannot_have_is_refused_with_the_reason() {
    let model = build(&Synthetic::moe());
    let limit = Spec::from_header(model.header()).unwrap().max_ranks();
    assert_eq!(limit.reason, RankLimitReason::Rows);
    let refusal = |ranks, config| {
        let rank = Shares::new(vec![1; ranks]).unwrap().rank(0).unwrap();
        Executor::for_rank(cpu(1), model.clone(), config, rank).err()
    };
    assert!(refusal(limit.ranks, LIMITS).is_none());
    assert!(matches!(refusal(limit.ranks + 1, LIMITS), Some(LoadError::Ranks { .. })));
    let apart = ExecutorConfig { experts: ExpertLocation::Apart, ..LIMITS };
    assert!(matches!(refusal(2, apart), Some(LoadError::RankWithoutExperts)));
}
