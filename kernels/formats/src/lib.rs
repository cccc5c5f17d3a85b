//! GGUF files, block types and quantizers.
