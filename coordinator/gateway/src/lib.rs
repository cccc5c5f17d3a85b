//! The gateway actor and its HTTP dialects.
