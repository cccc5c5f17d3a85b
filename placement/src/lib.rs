//! Measured costs in, plan out.
