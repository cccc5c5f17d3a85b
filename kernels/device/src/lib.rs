//! What the runtime asks of a device, whatever its kind.

#![forbid(unsafe_code)]
