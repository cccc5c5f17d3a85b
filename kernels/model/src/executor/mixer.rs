//! Mixers on a backend. Each type here is the loaded form of the spec's type of the same name.

use std::ops::Range;

use covey_backend::{Activation, Attention, Backend, DeltaInputs, Projection, Rope};

use super::error::LoadError;
use super::kv::LayerState;
use super::load::{Loader, Norm, optional};
use super::pages::Pages;
use super::program::spans_heads;
use super::workspace::{Workspace, keep_columns};
use crate::spec::{self, Columns, Rank};

/// The part of a layer in which tokens see each other. A mixer reads the workspace's `normed`, and
/// leaves its heads' results in `block_output`.
pub(super) enum Mixer<B: Backend> {
    GroupedQuery(Box<GroupedQuery<B>>),
    Latent(Box<Latent<B>>),
    DeltaNet(Box<DeltaNet<B>>),
}

/// Grouped-query attention (GQA).
pub(super) struct GroupedQuery<B: Backend> {
    query: B::Weight,
    query_norm: Option<Norm<B>>,
    /// This is absent in a layer that reads another layer's KV.
    own: Option<KvProjections<B>>,
    gate: Option<B::Weight>,
    sinks: Option<B::Buffer>,
    attention: Attention,
    rope: Rope,
    /// The heads that the rank attends with, among the queries that it has normed.
    query_columns: Columns,
    /// The rank's own heads, among those that it attends with.
    result_columns: Columns,
}

struct KvProjections<B: Backend> {
    key: B::Weight,
    key_norm: Option<Norm<B>>,
    value: Option<B::Weight>,
    value_norm: Option<Norm<B>>,
    /// The rank's own heads, among the keys that it has normed and among the values.
    columns: [Columns; 2],
}

/// Multi-head latent attention (MLA).
pub(super) struct Latent<B: Backend> {
    q_lora_a: Option<(B::Weight, Norm<B>)>,
    query: B::Weight,
    q_rope: B::Weight,
    latent: B::Weight,
    latent_norm: Norm<B>,
    k_rope: B::Weight,
    w_uk: Vec<B::Weight>,
    w_uv: Vec<B::Weight>,
    attention: Attention,
    rope: Rope,
}

/// A gated delta net.
pub(super) struct DeltaNet<B: Backend> {
    qkv: B::Weight,
    gate: B::Weight,
    beta: B::Weight,
    alpha: B::Weight,
    convolution: B::Buffer,
    decay: B::Buffer,
    norm: Norm<B>,
}

impl<B: Backend> Mixer<B> {
    /// Loads a rank's share of a mixer, but for its output projection. `own` has the rank's rows.
    pub fn load(
        loader: &mut Loader<'_, B>,
        own: &spec::Mixer,
        whole: &spec::Mixer,
        rank: &Rank,
    ) -> Result<Self, LoadError> {
        Ok(match (own, whole) {
            (spec::Mixer::GroupedQuery(own), spec::Mixer::GroupedQuery(whole)) => {
                Self::GroupedQuery(GroupedQuery::load(loader, own, whole, rank)?.into())
            }
            (spec::Mixer::Latent(own), _) => Self::Latent(Latent::load(loader, own)?.into()),
            (spec::Mixer::DeltaNet(own), spec::Mixer::DeltaNet(whole)) => {
                Self::DeltaNet(DeltaNet::load(loader, own, whole, rank)?.into())
            }
            _ => unreachable!("a share of a mixer is of the same kind"),
        })
    }

    /// The weight that the mixer reads first.
    pub fn first_weight(&self) -> &B::Weight {
        match self {
            Self::GroupedQuery(mixer) => &mixer.query,
            Self::Latent(mixer) => &mixer.latent,
            Self::DeltaNet(mixer) => &mixer.qkv,
        }
    }

    /// Makes the projections of the input that a tensor group may have to gather.
    pub fn project(&self, backend: &B, work: &mut Workspace<B>) {
        match self {
            Self::GroupedQuery(mixer) => mixer.project(backend, work),
            Self::Latent(mixer) => mixer.project(backend, work),
            Self::DeltaNet(_) => {}
        }
    }

    /// Does the rest of the mixer's work.
    pub fn run(&self, backend: &B, state: &mut LayerState<B>, work: &mut Workspace<B>) {
        match self {
            Self::GroupedQuery(mixer) => mixer.run(backend, &mut state.pages(), work),
            Self::Latent(mixer) => mixer.run(backend, &mut state.pages(), work),
            Self::DeltaNet(mixer) => mixer.run(backend, state, work),
        }
    }
}

/// Makes a buffer of some columns of each row of `values`.
fn picked<B: Backend>(loader: &Loader<'_, B>, values: &[f32], columns: &Columns) -> B::Buffer {
    let mut own = Vec::new();
    columns.pick(values, &mut own);
    loader.buffer(&own, columns.count())
}

impl<B: Backend> GroupedQuery<B> {
    fn load(
        loader: &mut Loader<'_, B>,
        spec: &spec::GroupedQuery,
        whole: &spec::GroupedQuery,
        rank: &Rank,
    ) -> Result<Self, LoadError> {
        let size = spec.head_size;
        // A norm that spans heads is applied to all ranks' heads, and any other to the rank's own.
        let normed = |norm, own, count| if spans_heads(norm, size) { 0..count } else { own };
        let pick = |heads: &[usize], among: Range<usize>, size| {
            Columns::of_heads(heads.iter().map(|head| head - among.start), among.len(), size)
        };
        let heads = whole.attention.heads;
        let own_heads = whole.query_axis().units.held(rank);
        let own_kv_heads = whole.kv_axis().units.held(rank);
        let attended = whole.attended_heads(rank);
        let places = own_heads.clone().filter_map(|own| attended.iter().position(|&at| at == own));
        let kv_columns = |norm| {
            let among = normed(norm, own_kv_heads.clone(), whole.kv_heads);
            pick(&Vec::from_iter(own_kv_heads.clone()), among, size)
        };
        Ok(Self {
            rope: loader.rope(&spec.rope, spec.head_size)?,
            query: loader.matrix(&spec.query)?,
            query_norm: optional(&spec.query_norm, |norm| loader.norm(norm))?,
            own: match &spec.keys {
                spec::KeyValues::Shared(_) => None,
                spec::KeyValues::Own(own) => Some(KvProjections {
                    key: loader.matrix(&own.key)?,
                    key_norm: optional(&own.key_norm, |norm| loader.norm(norm))?,
                    value: optional(&own.value, |value| loader.matrix(value))?,
                    value_norm: optional(&own.value_norm, |norm| loader.norm(norm))?,
                    columns: [&own.key_norm, &own.value_norm].map(kv_columns),
                }),
            },
            gate: optional(&spec.gate, |gate| loader.matrix(gate))?,
            sinks: optional(&spec.sinks, |sinks| {
                Ok(picked(loader, &loader.values(sinks)?, &pick(&attended, 0..heads, 1)))
            })?,
            attention: spec.attention,
            result_columns: Columns::of_heads(places, attended.len(), size),
            query_columns: pick(&attended, normed(&spec.query_norm, own_heads, heads), size),
        })
    }

    fn project(&self, backend: &B, work: &mut Workspace<B>) {
        let Workspace { normed, queries, keys, values, .. } = work;
        let query = Projection::new(&self.query, &mut *queries);
        match &self.own {
            None => backend.matmul(normed, &mut [query]),
            Some(KvProjections { key, value, .. }) => {
                let value = Projection::new(value.as_ref().unwrap_or(key), &mut *values);
                backend.matmul(normed, &mut [query, Projection::new(key, &mut *keys), value]);
            }
        }
    }

    /// The layer's own keys and values stay in the workspace, in the form in which they were cached.
    fn run(&self, backend: &B, kv: &mut Pages<'_, B>, work: &mut Workspace<B>) {
        let Workspace { batches, cos_sin, normed, queries, keys, values, host, .. } = work;
        let output = &mut work.block_output;
        let [temporary, ..] = &mut work.temporaries;
        let cos_sin = cos_sin.of(backend, &self.rope, &batches.all);
        if let Some(norm) = &self.query_norm {
            norm.apply_in_place(backend, queries, temporary);
        }
        if let Some(KvProjections { key_norm: Some(norm), .. }) = &self.own {
            norm.apply_in_place(backend, keys, temporary);
        }
        if let Some(KvProjections { value_norm: Some(norm), .. }) = &self.own {
            norm.apply_in_place(backend, values, temporary);
        }
        keep_columns(backend, &self.query_columns, queries, host);
        if let Some(KvProjections { columns: [key_columns, value_columns], .. }) = &self.own {
            keep_columns(backend, key_columns, keys, host);
            keep_columns(backend, value_columns, values, host);
        }
        // Both ropes come just before the append, so that a backend can make one kernel of the three.
        backend.rope(&self.rope, cos_sin, queries);
        if self.own.is_some() {
            backend.rope(&self.rope, cos_sin, keys);
            kv.hadamard_keys(backend, keys);
            kv.hadamard_values(backend, values);
            kv.append(backend, batches, keys, values);
        }
        kv.hadamard_keys(backend, queries);
        kv.attend(backend, self.attention, batches, queries, self.sinks.as_ref(), output);
        keep_columns(backend, &self.result_columns, output, host);
        kv.hadamard_values(backend, output);
        if let Some(gate) = &self.gate {
            backend.matmul(normed, &mut [Projection::new(gate, &mut *temporary)]);
            backend.gate(Activation::Sigmoid, temporary, output);
        }
    }
}

impl<B: Backend> Latent<B> {
    fn load(loader: &mut Loader<'_, B>, spec: &spec::Latent) -> Result<Self, LoadError> {
        Ok(Self {
            rope: loader.rope(&spec.rope, spec.rope_size())?,
            q_lora_a: optional(&spec.q_lora_a, |lora| {
                Ok((loader.matrix(&lora.down)?, loader.norm(&lora.norm)?))
            })?,
            latent: loader.matrix(&spec.latent)?,
            latent_norm: loader.norm(&spec.latent_norm)?,
            k_rope: loader.matrix(&spec.k_rope)?,
            query: loader.matrix(&spec.query)?,
            q_rope: loader.matrix(&spec.q_rope)?,
            w_uk: loader.stack(&spec.w_uk, spec.attention.heads)?,
            w_uv: loader.stack(&spec.w_uv, spec.attention.heads)?,
            attention: spec.attention,
        })
    }

    /// Leaves the compressed KV in the workspace's `values`, the rope key in its `block_output`, and
    /// any compressed queries in its `queries`.
    fn project(&self, backend: &B, work: &mut Workspace<B>) {
        let Workspace { normed, queries, values, block_output, .. } = work;
        let latent = Projection::new(&self.latent, values);
        let k_rope = Projection::new(&self.k_rope, block_output);
        match &self.q_lora_a {
            None => backend.matmul(normed, &mut [latent, k_rope]),
            Some((weight, _)) => {
                backend.matmul(normed, &mut [latent, k_rope, Projection::new(weight, queries)]);
            }
        }
    }

    /// Attends in the latent space: `w_uk` is absorbed into the queries, and `w_uv` is applied to the
    /// attention's result, so that only the compressed KV and one rope key a token are cached.
    fn run(&self, backend: &B, kv: &mut Pages<'_, B>, work: &mut Workspace<B>) {
        let Workspace { batches, cos_sin, normed, queries, keys, block_output, .. } = work;
        let cos_sin = cos_sin.of(backend, &self.rope, &batches.all);

        let [kv_latent, ..] = &mut work.temporaries;
        let k_rope = &mut *block_output;
        self.latent_norm.apply(backend, &work.values, kv_latent);
        backend.rope(&self.rope, cos_sin, k_rope);
        backend.concat_heads(1, [kv_latent, k_rope], keys);
        kv.append(backend, batches, keys, keys);

        if let Some((_, norm)) = &self.q_lora_a {
            norm.apply(backend, queries, normed);
        }
        let [q_latent, q_rope, q_nope] = &mut work.temporaries;
        let mut projections = [
            Projection::new(&self.query, &mut *q_nope),
            Projection::new(&self.q_rope, &mut *q_rope),
        ];
        backend.matmul(normed, &mut projections);
        backend.matmul_heads(q_nope, &self.w_uk, q_latent);
        backend.rope(&self.rope, cos_sin, q_rope);
        backend.concat_heads(self.attention.heads, [q_latent, q_rope], queries);

        let [latent_output, ..] = &mut work.temporaries;
        kv.attend(backend, self.attention, batches, queries, None, latent_output);
        backend.matmul_heads(latent_output, &self.w_uv, block_output);
    }
}

impl<B: Backend> DeltaNet<B> {
    fn load(
        loader: &mut Loader<'_, B>,
        spec: &spec::DeltaNet,
        whole: &spec::DeltaNet,
        rank: &Rank,
    ) -> Result<Self, LoadError> {
        let by_channel = loader.values(&spec.convolution)?;
        let taps = spec.shape.taps;
        let by_tap = (0..taps).flat_map(|tap| by_channel[tap..].iter().step_by(taps).copied());
        // A sound file's rates are negative already. A positive one would make the state overflow.
        let rates = loader.values(&spec.rates)?.into_iter().map(|rate| -rate.abs());
        let decay: Vec<_> = rates.chain(loader.values(&spec.alpha_bias)?).collect();
        Ok(Self {
            qkv: loader.matrix(&spec.qkv)?,
            gate: loader.matrix(&spec.gate)?,
            beta: loader.matrix(&spec.beta)?,
            alpha: loader.matrix(&spec.alpha)?,
            convolution: picked(loader, &Vec::from_iter(by_tap), &whole.channel_axis().held(rank)),
            decay: picked(loader, &decay, &whole.value_axis(1).held(rank)),
            norm: loader.norm(&spec.norm)?,
        })
    }

    fn run(&self, backend: &B, state: &mut LayerState<B>, work: &mut Workspace<B>) {
        let Workspace { batches, normed, queries, values, block_output, temporaries, .. } = work;
        let [gates, betas, alphas] = temporaries;
        let mut projections = [
            Projection::new(&self.qkv, &mut *queries),
            Projection::new(&self.gate, &mut *gates),
            Projection::new(&self.beta, &mut *betas),
            Projection::new(&self.alpha, &mut *alphas),
        ];
        backend.matmul(normed, &mut projections);
        let Self { convolution, decay, .. } = self;
        let inputs = DeltaInputs { qkv: &*queries, betas, alphas, convolution, decay };
        let (slots, group) = state.slots();
        backend.delta_net(batches.group(group), &inputs, slots, values);
        self.norm.apply(backend, values, block_output);
        backend.gate(Activation::Silu, gates, block_output);
    }
}
