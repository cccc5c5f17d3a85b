//! Mixers on a backend. Each type here is the loaded form of the spec's type of the same name.

use covey_backend::{Activation, Attention, Backend, DeltaInputs, Projection, Rope};

use super::LoadError;
use super::kv::LayerState;
use super::load::{Loader, Norm, optional};
use super::pages::Pages;
use super::workspace::Workspace;
use crate::spec;

/// It reads the workspace's `normed`, and leaves its heads' results in `mixed`.
pub(super) enum Mixer<B: Backend> {
    GroupedQuery(Box<GroupedQuery<B>>),
    Latent(Box<Latent<B>>),
    DeltaNet(Box<DeltaNet<B>>),
}

pub(super) struct GroupedQuery<B: Backend> {
    query: B::Weight,
    query_norm: Option<Norm<B>>,
    own: Option<KvProjections<B>>,
    gate: Option<B::Weight>,
    sinks: Option<B::Buffer>,
    attention: Attention,
    rope: Rope,
}

struct KvProjections<B: Backend> {
    key: B::Weight,
    key_norm: Option<Norm<B>>,
    value: Option<B::Weight>,
    value_norm: Option<Norm<B>>,
}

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
    /// The mixer, and the weight that takes its results to hidden size.
    pub fn load(
        loader: &mut Loader<'_, B>,
        spec: &spec::Mixer,
    ) -> Result<(Self, B::Weight), LoadError> {
        let (mixer, output) = match spec {
            spec::Mixer::GroupedQuery(spec) => {
                (Self::GroupedQuery(GroupedQuery::load(loader, spec)?.into()), &spec.output)
            }
            spec::Mixer::Latent(spec) => {
                (Self::Latent(Latent::load(loader, spec)?.into()), &spec.output)
            }
            spec::Mixer::DeltaNet(spec) => {
                (Self::DeltaNet(DeltaNet::load(loader, spec)?.into()), &spec.output)
            }
        };
        Ok((mixer, loader.matrix(output)?))
    }

    pub fn run(&self, backend: &B, state: &mut LayerState<B>, work: &mut Workspace<B>) {
        match self {
            Self::GroupedQuery(mixer) => mixer.run(backend, &mut state.pages(), work),
            Self::Latent(mixer) => mixer.run(backend, &mut state.pages(), work),
            Self::DeltaNet(mixer) => mixer.run(backend, state, work),
        }
    }
}

impl<B: Backend> GroupedQuery<B> {
    fn load(loader: &mut Loader<'_, B>, spec: &spec::GroupedQuery) -> Result<Self, LoadError> {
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
                }),
            },
            gate: optional(&spec.gate, |gate| loader.matrix(gate))?,
            sinks: optional(&spec.sinks, |sinks| loader.vector(sinks))?,
            attention: spec.attention,
        })
    }

    /// Its own keys and values stay in the workspace, as they were cached.
    fn run(&self, backend: &B, kv: &mut Pages<'_, B>, work: &mut Workspace<B>) {
        let Workspace { batches, cos_sin, normed, queries, keys, values, mixed, spare, .. } = work;
        let batch = &batches.all;
        let [spare, ..] = spare;
        let query = Projection::new(&self.query, &mut *queries);
        match &self.own {
            None => backend.matmul(normed, &mut [query]),
            Some(KvProjections { key, value, .. }) => {
                let value = Projection::new(value.as_ref().unwrap_or(key), &mut *values);
                backend.matmul(normed, &mut [query, Projection::new(key, &mut *keys), value]);
            }
        }
        let cos_sin = cos_sin.of(backend, &self.rope, batch);
        self.query_norm.iter().for_each(|norm| norm.apply_in_place(backend, queries, spare));
        if let Some(own) = &self.own {
            own.key_norm.iter().for_each(|norm| norm.apply_in_place(backend, keys, spare));
            own.value_norm.iter().for_each(|norm| norm.apply_in_place(backend, values, spare));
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
        kv.attend(backend, self.attention, batches, queries, self.sinks.as_ref(), mixed);
        kv.hadamard_values(backend, mixed);
        if let Some(gate) = &self.gate {
            backend.matmul(normed, &mut [Projection::new(gate, &mut *spare)]);
            backend.gate(Activation::Sigmoid, spare, mixed);
        }
    }
}

impl<B: Backend> Latent<B> {
    fn load(loader: &mut Loader<'_, B>, spec: &spec::Latent) -> Result<Self, LoadError> {
        Ok(Self {
            rope: loader.rope(&spec.rope, spec.k_rope.shape.rows)?,
            q_lora_a: optional(&spec.q_lora_a, |(matrix, norm)| {
                Ok((loader.matrix(matrix)?, loader.norm(norm)?))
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

    fn run(&self, backend: &B, kv: &mut Pages<'_, B>, work: &mut Workspace<B>) {
        let Workspace { batches, cos_sin, normed, queries, keys, mixed, spare, .. } = work;
        let cos_sin = cos_sin.of(backend, &self.rope, &batches.all);
        let [plain, rotated, spare] = spare;
        let key = Projection::new(&self.k_rope, &mut *rotated);
        backend.matmul(normed, &mut [Projection::new(&self.latent, &mut *spare), key]);
        self.latent_norm.apply(backend, spare, plain);
        backend.rope(&self.rope, cos_sin, rotated);
        backend.concat_heads(1, [plain, rotated], keys);
        kv.append(backend, batches, keys, keys);

        if let Some((weight, norm)) = &self.q_lora_a {
            backend.matmul(normed, &mut [Projection::new(weight, &mut *spare)]);
            norm.apply(backend, spare, normed);
        }
        let query = Projection::new(&self.q_rope, &mut *rotated);
        backend.matmul(normed, &mut [Projection::new(&self.query, &mut *spare), query]);
        backend.matmul_heads(spare, &self.w_uk, plain);
        backend.rope(&self.rope, cos_sin, rotated);
        backend.concat_heads(self.attention.heads, [plain, rotated], queries);
        kv.attend(backend, self.attention, batches, queries, None, plain);
        backend.matmul_heads(plain, &self.w_uv, mixed);
    }
}

impl<B: Backend> DeltaNet<B> {
    fn load(loader: &mut Loader<'_, B>, spec: &spec::DeltaNet) -> Result<Self, LoadError> {
        let by_channel = loader.values(&spec.convolution)?;
        let taps = spec.shape.taps;
        let by_tap = (0..taps).flat_map(|tap| by_channel[tap..].iter().step_by(taps).copied());
        // A true file's rates are negative already. With others, the state would grow without bound.
        let rates = loader.values(&spec.rates)?.into_iter().map(|rate| -rate.abs());
        let decay: Vec<_> = rates.chain(loader.values(&spec.alpha_bias)?).collect();
        Ok(Self {
            qkv: loader.matrix(&spec.qkv)?,
            gate: loader.matrix(&spec.gate)?,
            beta: loader.matrix(&spec.beta)?,
            alpha: loader.matrix(&spec.alpha)?,
            convolution: loader.buffer(&by_tap.collect::<Vec<_>>(), spec.shape.channels()),
            decay: loader.buffer(&decay, spec.shape.value_heads),
            norm: loader.norm(&spec.norm)?,
        })
    }

    fn run(&self, backend: &B, state: &mut LayerState<B>, work: &mut Workspace<B>) {
        let Workspace { batches, normed, queries, values, mixed, spare, .. } = work;
        let [gates, betas, alphas] = spare;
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
        self.norm.apply(backend, values, mixed);
        backend.gate(Activation::Silu, gates, mixed);
    }
}
