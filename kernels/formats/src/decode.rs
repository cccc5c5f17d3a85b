//! Parses a header from untrusted bytes. Every count is checked against the bytes that are left
//! before memory is allocated for it.

use std::io::Read;

use crate::{
    Array, BlockType, FormatError, Header, MAX_HEADER_BYTES, Metadata, Strings, TensorInfo, Value,
    header::{MAGIC, MAX_DIMS},
    value::{ARRAY_ID, BOOL_ID, STRING_ID, number_types},
};

/// The start of a Git LFS pointer, whose first line is
/// `version https://git-lfs.github.com/spec/v1`.
const LFS_POINTER: &[u8] = b"version https://git-lfs";
/// An entry takes several times more memory than it does bytes of the file, so the numbers of keys
/// and tensors have limits of their own.
const MAX_KEYS: u64 = 1 << 14;
const MAX_TENSORS: u64 = 1 << 18;
const MAX_NAME_BYTES: u64 = 1024;

impl Header {
    /// Reads the header at the start of `bytes`, which may go on beyond it. With too few bytes the
    /// error is [`FormatError::Truncated`].
    pub fn parse(bytes: &[u8]) -> Result<Self, FormatError> {
        header(bytes, bytes.len() as u64)
    }
}

/// Reads the header at the start of `input`, which has `size` bytes.
pub(crate) fn header(input: impl Read, size: u64) -> Result<Header, FormatError> {
    let mut decoder = Decoder { input, size, position: 0, scratch: Vec::new() };
    decoder.preamble()?;
    let tensors = decoder.count("the number of tensors", MAX_TENSORS)?;
    let keys = decoder.count("the number of keys", MAX_KEYS)?;
    let entries = (0..keys).map(|_| decoder.entry()).collect::<Result<_, _>>()?;
    let tensors = (0..tensors).map(|_| decoder.tensor()).collect::<Result<_, _>>()?;
    let header = Header { metadata: Metadata { entries }, tensors };
    header.check()?;
    Ok(header)
}

struct Decoder<R> {
    input: R,
    size: u64,
    position: u64,
    scratch: Vec<u8>,
}

macro_rules! decoders {
    ($($variant:ident $number:ident $id:literal),*) => {
        fn value(&mut self, key: &str) -> Result<Value, FormatError> {
            Ok(match self.u32()? {
                $($id => Value::$variant($number::from_le_bytes(self.fixed()?)),)*
                BOOL_ID => Value::Bool(self.fixed()? != [0]),
                STRING_ID => Value::String(self.string(key, MAX_HEADER_BYTES)?.to_owned()),
                ARRAY_ID => Value::Array(self.array(key)?),
                id => return Err(malformed(format!("{key} has the unknown type {id}"))),
            })
        }

        fn array(&mut self, key: &str) -> Result<Array, FormatError> {
            Ok(match self.u32()? {
                $($id => Array::$variant(self.items(key, $number::from_le_bytes)?),)*
                BOOL_ID => Array::Bool(self.items(key, |[byte]| byte != 0)?),
                STRING_ID => Array::String(self.strings(key)?),
                id => return Err(malformed(format!("{key} is an array of the type {id}"))),
            })
        }
    };
}

impl<R: Read> Decoder<R> {
    number_types!(decoders);

    fn preamble(&mut self) -> Result<(), FormatError> {
        let magic: [u8; 4] = self.fixed()?;
        if magic != MAGIC {
            let mut start = magic.to_vec();
            self.input.by_ref().take(LFS_POINTER.len() as u64).read_to_end(&mut start)?;
            let pointer = start.starts_with(LFS_POINTER);
            return Err(if pointer { FormatError::LfsPointer } else { FormatError::NotGguf });
        }
        match self.u32()? {
            2 | 3 => Ok(()),
            version if matches!(version.swap_bytes(), 2 | 3) => Err(FormatError::BigEndian),
            version => Err(FormatError::Version(version)),
        }
    }

    fn entry(&mut self) -> Result<(String, Value), FormatError> {
        let key = self.name("a key")?;
        let value = self.value(&key)?;
        Ok((key, value))
    }

    fn tensor(&mut self) -> Result<TensorInfo, FormatError> {
        let name = self.name("a tensor's name")?;
        let rank = self.u32()?;
        if rank as usize > MAX_DIMS {
            return Err(malformed(format!("tensor {name} has {rank} dimensions")));
        }
        let dims = (0..rank).map(|_| self.u64()).collect::<Result<_, _>>()?;
        let id = self.u32()?;
        let Some(ty) = BlockType::from_id(id) else {
            return Err(FormatError::UnknownType { tensor: name, id });
        };
        Ok(TensorInfo { name, ty, dims, offset: self.u64()? })
    }

    /// Reads a name. Names end up in messages, so they may not hold control characters that a
    /// terminal would act on.
    fn name(&mut self, what: &str) -> Result<String, FormatError> {
        let name = self.string(what, MAX_NAME_BYTES)?;
        if name.is_empty() || name.contains(char::is_control) {
            return Err(malformed(format!("{what} is {name:?}")));
        }
        Ok(name.to_owned())
    }

    fn items<T, const BYTES: usize>(
        &mut self,
        key: &str,
        item: impl Fn([u8; BYTES]) -> T,
    ) -> Result<Vec<T>, FormatError> {
        let len = self.length(key, MAX_HEADER_BYTES, BYTES as u64)?;
        let mut items = Vec::with_capacity(len);
        for _ in 0..len {
            items.push(item(self.fixed()?));
        }
        Ok(items)
    }

    fn strings(&mut self, key: &str) -> Result<Strings, FormatError> {
        let mut items = Strings::default();
        for _ in 0..self.length(key, MAX_HEADER_BYTES, 8)? {
            items.push(self.string(key, MAX_HEADER_BYTES)?);
        }
        items.shrink_to_fit();
        Ok(items)
    }

    fn string(&mut self, what: &str, max: u64) -> Result<&str, FormatError> {
        let len = self.length(what, max, 1)?;
        self.scratch.resize(len, 0);
        self.input.read_exact(&mut self.scratch)?;
        self.position += len as u64;
        str::from_utf8(&self.scratch).map_err(|_| malformed(format!("{what} is not UTF-8")))
    }

    /// Reads the length of a list whose items take at least `item_bytes` each, and checks that the
    /// input has room for them.
    fn length(&mut self, what: &str, max: u64, item_bytes: u64) -> Result<usize, FormatError> {
        let len = self.u64()?;
        if len > max / item_bytes {
            return Err(malformed(format!("{what} has the impossible length {len}")));
        }
        self.require(len * item_bytes)?;
        Ok(len as usize)
    }

    fn count(&mut self, what: &str, max: u64) -> Result<u64, FormatError> {
        match self.u64()? {
            count if count > max => Err(malformed(format!("{what} is {count}, above {max}"))),
            count => Ok(count),
        }
    }

    fn u32(&mut self) -> Result<u32, FormatError> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, FormatError> {
        self.fixed().map(u64::from_le_bytes)
    }

    fn fixed<const BYTES: usize>(&mut self) -> Result<[u8; BYTES], FormatError> {
        self.require(BYTES as u64)?;
        let mut bytes = [0; BYTES];
        self.input.read_exact(&mut bytes)?;
        self.position += BYTES as u64;
        Ok(bytes)
    }

    /// Checks that the input has `bytes` more bytes, within the limit on a header's size.
    fn require(&self, bytes: u64) -> Result<(), FormatError> {
        let need = self.position + bytes;
        if need > MAX_HEADER_BYTES {
            Err(malformed(format!("it is longer than {} MiB", MAX_HEADER_BYTES >> 20)))
        } else if need > self.size {
            Err(FormatError::Truncated { have: self.size, need })
        } else {
            Ok(())
        }
    }
}

fn malformed(rule: String) -> FormatError {
    FormatError::Malformed(rule)
}
