//! SIMD kernels and the compute thread pool.
