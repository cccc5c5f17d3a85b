//! A header to bytes.

use crate::{
    Array, Header, Value,
    header::MAGIC,
    value::{ARRAY_ID, BOOL_ID, STRING_ID, number_types},
};

const VERSION: u32 = 3;

pub(crate) fn header(header: &Header, sink: impl FnMut(&[u8])) {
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
        tensor.dims.iter().for_each(|dim| out.bytes(&dim.to_le_bytes()));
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
                    items.iter().for_each(|number| self.bytes(&number.to_le_bytes()));
                })*
                Array::Bool(items) => {
                    self.u32(BOOL_ID).len(items.len());
                    items.iter().for_each(|flag| self.bytes(&[u8::from(*flag)]));
                }
                Array::String(items) => {
                    self.u32(STRING_ID).len(items.len());
                    items.iter().for_each(|text| self.string(text));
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
