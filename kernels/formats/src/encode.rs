//! Serializes a header.

use crate::{
    Array, Header, Value,
    header::MAGIC,
    value::{ARRAY_ID, BOOL_ID, STRING_ID, number_types},
};

const VERSION: u32 = 3;

impl Header {
    /// Encodes the header as GGUF version 3, without the padding that precedes the data.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.encoded_len() as usize);
        self.encode_with(|piece| bytes.extend_from_slice(piece));
        bytes
    }

    /// Hands [`encode`](Self::encode)'s bytes to `sink` in pieces, without gathering them.
    pub fn encode_with(&self, sink: impl FnMut(&[u8])) {
        write_header(self, sink);
    }

    /// The length of [`encode`](Self::encode)'s bytes.
    pub fn encoded_len(&self) -> u64 {
        let mut len = 0;
        self.encode_with(|piece| len += piece.len() as u64);
        len
    }
}

fn write_header(header: &Header, sink: impl FnMut(&[u8])) {
    let mut out = Encoder(sink);
    out.bytes(&MAGIC);
    out.u32(VERSION);
    out.len(header.tensors.len());
    out.len(header.metadata.iter().len());
    for (key, value) in header.metadata.iter() {
        out.string(key);
        out.value(value);
    }
    for tensor in &header.tensors {
        out.string(&tensor.name);
        out.u32(tensor.dims.len() as u32);
        for dim in tensor.dims.iter() {
            out.bytes(&dim.to_le_bytes());
        }
        out.u32(tensor.ty.id());
        out.bytes(&tensor.offset.to_le_bytes());
    }
}

struct Encoder<F>(F);

macro_rules! encoders {
    ($($variant:ident $number:ident $id:literal),*) => {
        fn value(&mut self, value: &Value) {
            match value {
                $(Value::$variant(number) => self.u32($id).bytes(&number.to_le_bytes()),)*
                Value::Bool(flag) => self.u32(BOOL_ID).bytes(&[u8::from(*flag)]),
                Value::String(text) => self.u32(STRING_ID).string(text),
                Value::Array(array) => self.u32(ARRAY_ID).array(array),
            }
        }

        fn array(&mut self, array: &Array) {
            match array {
                $(Array::$variant(items) => {
                    self.u32($id).len(items.len());
for number in items.iter() { self.bytes(&number.to_le_bytes()); }
                })*
                Array::Bool(items) => {
                    self.u32(BOOL_ID).len(items.len());
for flag in items.iter() { self.bytes(&[u8::from(*flag)]); }
                }
                Array::String(items) => {
                    self.u32(STRING_ID).len(items.len());
for text in items.iter() { self.string(text); }
                }
            }
        }
    };
}

impl<F: FnMut(&[u8])> Encoder<F> {
    number_types!(encoders);

    fn bytes(&mut self, bytes: &[u8]) {
        (self.0)(bytes);
    }

    fn u32(&mut self, number: u32) -> &mut Self {
        self.bytes(&number.to_le_bytes());
        self
    }

    fn len(&mut self, len: usize) {
        self.bytes(&(len as u64).to_le_bytes());
    }

    fn string(&mut self, text: &str) {
        self.len(text.len());
        self.bytes(text.as_bytes());
    }
}
