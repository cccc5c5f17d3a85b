//! Multi-process tests, benchmarks and real clients.
