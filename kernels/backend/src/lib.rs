//! The Backend trait and its scalar reference.
