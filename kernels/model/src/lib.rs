//! Layer specs, model families, the executor and the sampler.
