//! Small seeded computations that any backend can run, so that two can be compared.

use covey_backend::{
    Activation, Attention, Backend, BackendError, Batch, Codec, Combine, FeedForward, KvFloat,
    KvShape, KvType, PAGE_TOKENS, Packed, PackedShape, Projection, Rope, RopeStyle, Router,
    RouterVectors, WeightShape,
};
use covey_formats::{BlockType, dequantize};

#[derive(Clone, Debug)]
pub(crate) enum Case {
    /// A number of rows and of columns, which go through every operation that takes no weights.
    Rows(usize, usize),
    /// A number of tokens, times a plain weight, and times a weight with a bias whose product is
    /// added to its output.
    Product(WeightShape, usize),
    /// Rows that go through a router, and then through experts whose gates have this shape.
    Experts {
        router: Router,
        experts: usize,
        shape: WeightShape,
        rows: usize,
    },
    Attention(AttentionCase),
    Layer(LayerCase),
}

/// A layer's operations up to its MLP, in the executor's order, which lets a backend fuse some of
/// them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerCase {
    pub rows: usize,
    pub head_size: usize,
    pub style: RopeStyle,
    /// The pairs of a head that are rotated.
    pub pairs: usize,
    pub kv: KvFloat,
}

#[derive(Clone, Debug)]
pub(crate) struct AttentionCase {
    pub attention: Attention,
    pub kv_heads: usize,
    pub head_size: usize,
    pub ty: KvType,
    pub has_sinks: bool,
    /// The position and the number of rows of each span.
    pub spans: Vec<(usize, usize)>,
}

/// Returns the largest difference between two runs' results, as a share of the largest expected
/// value.
pub(crate) fn error(found: &[Vec<f32>], expected: &[Vec<f32>]) -> f32 {
    // In this order, a NaN is the largest value.
    let largest = |values: &mut dyn Iterator<Item = f32>| {
        values.map(f32::abs).max_by(f32::total_cmp).unwrap_or(0.0)
    };
    largest(&mut found.iter().zip(expected).map(|(found, expected)| {
        assert_eq!(found.len(), expected.len(), "shapes differ");
        let difference = largest(&mut found.iter().zip(expected).map(|(a, b)| a - b));
        difference / largest(&mut expected.iter().copied())
    }))
}

/// Runs cases on a backend, with inputs that are the same on every backend.
pub(crate) struct CaseRunner<'a, B> {
    pub backend: &'a B,
    state: u64,
    results: Vec<Vec<f32>>,
}

impl Case {
    /// Runs the case, and returns each of its results.
    pub fn run<B: Backend>(&self, backend: &B) -> Result<Vec<Vec<f32>>, BackendError> {
        let mut runner = CaseRunner::new(backend);
        match *self {
            Self::Rows(rows, columns) => runner.rows(rows, columns),
            Self::Product(shape, tokens) => runner.product(shape, tokens)?,
            Self::Experts { router, experts, shape, rows } => {
                runner.experts(router, experts, shape, rows)?;
            }
            Self::Attention(ref case) => runner.attention(case)?,
            Self::Layer(case) => runner.layer(case)?,
        }
        Ok(runner.results)
    }
}

impl<'a, B: Backend> CaseRunner<'a, B> {
    pub fn new(backend: &'a B) -> Self {
        Self { backend, state: 1, results: Vec::new() }
    }

    fn next(&mut self) -> u32 {
        self.state = self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.state >> 32) as u32
    }

    /// Returns random values from -1 to 1.
    pub fn values(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.next() as i32 as f32 / i32::MAX as f32).collect()
    }

    pub fn buffer(&mut self, rows: usize, columns: usize) -> B::Buffer {
        let mut buffer = self.backend.new_buffer();
        self.backend.upload(&self.values(rows * columns), columns, &mut buffer);
        buffer
    }

    /// Returns a random block that happens to dequantize to values of a fair size.
    fn block(&mut self, ty: BlockType) -> Vec<u8> {
        let mut values = vec![0.0; ty.block_len()];
        loop {
            let bytes: Vec<_> = (0..ty.block_bytes()).map(|_| self.next() as u8).collect();
            let is_read = dequantize(ty, &bytes, &mut values).is_ok();
            let is_fair = values.iter().all(|value| value.abs() < 0.5) && values[0].abs() > 0.01;
            if is_fair || !is_read {
                return bytes;
            }
        }
    }

    pub fn weight(&mut self, shape: WeightShape) -> Result<B::Weight, BackendError> {
        let pool: Vec<_> = (0..17).map(|_| self.block(shape.ty)).collect();
        self.backend.load_weight(shape, &mut |_, bytes| {
            for block in bytes.chunks_mut(shape.ty.block_bytes()) {
                block.copy_from_slice(&pool[self.next() as usize % pool.len()]);
            }
            Ok(())
        })
    }

    /// Makes an MLP whose gate has this shape.
    pub fn mlp(&mut self, shape: WeightShape) -> Result<FeedForward<B::Weight>, BackendError> {
        let gate = self.weight(shape)?;
        let mut up = self.weight(shape)?;
        self.backend.set_bias(&mut up, self.values(shape.rows));
        let down =
            self.weight(WeightShape { rows: shape.columns, columns: shape.rows, ..shape })?;
        Ok(FeedForward { gate, up, down, activation: Activation::Silu })
    }

    fn keep(&mut self, result: &B::Buffer) {
        let mut values = Vec::new();
        self.backend.read(result, &mut values);
        self.results.push(values);
    }

    /// Runs the operations that take no weights, on rows of two heads.
    fn rows(&mut self, rows: usize, columns: usize) {
        let backend = self.backend;
        let head_size = columns / 2;
        let [input, mut values, mut other] = [(); 3].map(|()| self.buffer(rows, columns));
        for run in [columns, head_size] {
            backend.rms_norm(&input, &self.buffer(1, run), 1e-3, &mut values);
            self.keep(&values);
        }
        for (style, pairs) in [(RopeStyle::Interleaved, 2), (RopeStyle::Neox, 3)] {
            let frequencies = vec![0.0; head_size.div_ceil(pairs).min(head_size / 2)];
            let rope = Rope { head_size, style, frequencies, magnitude: 1.0 };
            backend.rope(&rope, &self.buffer(rows, rope.rotated_size()), &mut values);
            self.keep(&values);
        }
        let clamped = Activation::ClampedSwish { limit: 0.5, alpha: 1.7 };
        let activations = [Activation::Silu, Activation::Gelu, Activation::Sigmoid, clamped];
        for (activation, width) in activations.into_iter().zip([columns, columns, 1, columns]) {
            backend.gate(activation, &self.buffer(rows, width), &mut values);
            self.keep(&values);
        }
        backend.add(&input, 0.3, 2.0, &mut values);
        backend.soft_cap(0.7, &mut values);
        backend.concat_heads(2, [&values, &self.buffer(rows, 6)], &mut other);
        backend.gather(&other, &[rows as u32 - 1, 0, rows as u32 / 2], &mut values);
        self.keep(&values);
    }

    fn product(&mut self, shape: WeightShape, tokens: usize) -> Result<(), BackendError> {
        let plain = self.weight(shape)?;
        let mut biased = self.weight(shape)?;
        self.backend.set_bias(&mut biased, self.values(shape.rows));
        let input = self.buffer(tokens, shape.columns);
        let mut first = self.backend.new_buffer();
        let mut second = self.buffer(tokens, shape.rows);
        let added = Projection::residual(&biased, 0.5, &mut second);
        self.backend.matmul(&input, &mut [Projection::new(&plain, &mut first), added]);
        self.keep(&first);
        self.keep(&second);
        Ok(())
    }

    fn experts(
        &mut self,
        router: Router,
        experts: usize,
        shape: WeightShape,
        rows: usize,
    ) -> Result<(), BackendError> {
        let backend = self.backend;
        let mut routes = B::Routes::default();
        let mut choices = Vec::new();
        let mlps = (0..experts).map(|_| self.mlp(shape)).collect::<Result<Vec<_>, _>>()?;
        let [bias, scales] = [(); 2].map(|()| (router.groups > 1).then(|| self.buffer(1, experts)));
        let logits = self.buffer(rows, experts);
        backend.route(
            router,
            RouterVectors { bias, scales }.map(|vector| vector),
            &logits,
            &mut routes,
        );
        backend.read_routes(&routes, &mut choices);
        self.results.push(choices.iter().map(|choice| choice.expert as f32 + 1.0).collect());
        self.results.push(choices.iter().map(|choice| choice.weight).collect());

        let [input, mut output] = [(); 2].map(|()| self.buffer(rows, shape.columns));
        backend.experts(&input, &routes, &mlps, Combine::Add { scale: 0.5 }, &mut output);
        self.keep(&output);
        backend.feed_forward(&input, &mlps[0], Combine::Replace, &mut output);
        self.keep(&output);
        backend.combine_experts(
            &routes,
            &self.values(choices.len() * 3),
            Combine::Replace,
            &mut output,
        );
        self.keep(&output);
        Ok(())
    }

    /// Runs a layer with four query heads and two KV heads.
    fn layer(&mut self, case: LayerCase) -> Result<(), BackendError> {
        let backend = self.backend;
        let LayerCase { rows, head_size, style, pairs, kv: ty } = case;
        let shape =
            WeightShape { ty: BlockType::Q8_0, rows: 4 * head_size, columns: 4 * head_size };
        let kv_shape = WeightShape { rows: 2 * head_size, ..shape };
        let query = self.weight(shape)?;
        let key = self.weight(kv_shape)?;
        let value = self.weight(kv_shape)?;
        let output = self.weight(shape)?;

        let mut residual = self.buffer(rows, shape.columns);
        let [mut normed, mut queries, mut keys, mut values] =
            [(); 4].map(|()| backend.new_buffer());
        backend.rms_norm(&residual, &self.buffer(1, shape.columns), 1e-3, &mut normed);
        let projections = &mut [
            Projection::new(&query, &mut queries),
            Projection::new(&key, &mut keys),
            Projection::new(&value, &mut values),
        ];
        backend.matmul(&normed, projections);

        let rope = Rope { head_size, style, frequencies: vec![0.0; pairs], magnitude: 1.0 };
        let cos_sin = self.buffer(rows, rope.rotated_size());
        let key_size = head_size;
        let value_size = head_size;
        let pages = KvShape { ty, heads: 2, key_size, value_size, values_in_keys: false };
        let mut kv = backend.new_kv(pages, 3)?;
        let mut batch = Batch::default();
        batch.push(0, rows, &[2, 0]);
        backend.rope(&rope, &cos_sin, &mut queries);
        backend.rope(&rope, &cos_sin, &mut keys);
        backend.append_kv(&batch, &keys, &values, &mut kv);

        let attention = Attention::plain(4, 0.05);
        backend.attention(attention, &batch, &queries, (&kv, None), None, &mut normed);
        backend.matmul(&normed, &mut [Projection::residual(&output, 0.5, &mut residual)]);
        // This changes rows whose quantized form a backend may still have.
        backend.soft_cap(0.5, &mut normed);
        backend.matmul(&normed, &mut [Projection::new(&value, &mut values)]);
        for result in [&queries, &keys, &residual, &values] {
            self.keep(result);
        }
        Ok(())
    }

    fn attention(&mut self, case: &AttentionCase) -> Result<(), BackendError> {
        let backend = self.backend;
        let &AttentionCase { attention, kv_heads: heads, head_size, .. } = case;
        let ty = case.ty.float();
        let key_size = head_size;
        let value_size = head_size;
        let shape = KvShape { ty, heads, key_size, value_size, values_in_keys: false };
        // The sequences' pages are interleaved, and in another order in the packed pool.
        let longest = case.spans.iter().map(|(position, rows)| position + rows).max().unwrap_or(0);
        let count = (longest.div_ceil(PAGE_TOKENS) * case.spans.len()) as u32;
        let [mut all, mut last] = [(); 2].map(|()| [Batch::default(), Batch::default()]);
        for (first, &(position, rows)) in (0..).zip(&case.spans) {
            let own: Vec<_> = (first..count).step_by(case.spans.len()).collect();
            let reversed = own.iter().map(|page| count - 1 - page).collect();
            for (pool, pages) in [reversed, own].iter().enumerate() {
                all[pool].push(0, position + rows, pages);
                last[pool].push(position, rows, pages);
            }
        }
        let mut kv = backend.new_kv(shape, count as usize)?;
        let [keys, values] = [(); 2].map(|()| self.buffer(all[0].rows(), heads * head_size));
        backend.append_kv(&all[0], &keys, &values, &mut kv);
        let mut packed = None;
        if let (KvType::Packed(_), Ok(shape)) = (case.ty, PackedShape::new(shape, [Codec::Q8_0; 2]))
        {
            let pages = packed.insert(backend.new_packed(shape, count as usize)?);
            backend.pack_kv(&all[0], &kv, Packed { pages, batch: &all[1] });
        }
        let packed = packed.as_ref().map(|pages| Packed { pages, batch: &last[1] });
        let queries = self.buffer(last[0].rows(), attention.heads * head_size);
        let sinks = case.has_sinks.then(|| self.buffer(1, attention.heads));
        let mut output = backend.new_buffer();
        backend.attention(
            attention,
            &last[0],
            &queries,
            (&kv, packed),
            sinks.as_ref(),
            &mut output,
        );
        self.keep(&output);
        Ok(())
    }
}
