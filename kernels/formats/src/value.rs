//! The values that a header's keys hold.

use std::fmt;

/// Calls `$with!` with each number type's variant, Rust type and GGUF id.
macro_rules! number_types {
    ($with:ident) => {
        $with! {
            U8 u8 0, I8 i8 1, U16 u16 2, I16 i16 3, U32 u32 4, I32 i32 5, F32 f32 6,
            U64 u64 10, I64 i64 11, F64 f64 12
        }
    };
}
pub(crate) use number_types;

pub(crate) const BOOL_ID: u32 = 7;
pub(crate) const STRING_ID: u32 = 8;
pub(crate) const ARRAY_ID: u32 = 9;

macro_rules! values {
    ($($variant:ident $number:ident $id:literal),*) => {
        /// The value of one key. `From` makes one from any number or string, or from a vector of
        /// them.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Value {
            $(#[doc = concat!("One `", stringify!($number), "`.")] $variant($number),)*
            /// One `bool`.
            Bool(bool),
            /// UTF-8 text.
            String(String),
            /// Any number of values of one type.
            Array(Array),
        }

        /// Values of one type. As in llama.cpp, arrays do not nest.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Array {
            $(#[doc = concat!("An array of `", stringify!($number), "`.")] $variant(Vec<$number>),)*
            /// An array of `bool`.
            Bool(Vec<bool>),
            /// An array of strings.
            String(Strings),
        }

        impl Array {
            /// The number of items.
            pub fn len(&self) -> usize {
                match self {
                    $(Self::$variant(items) => items.len(),)*
                    Self::Bool(items) => items.len(),
                    Self::String(items) => items.len(),
                }
            }

            /// Returns a copy of one item.
            pub fn get(&self, index: usize) -> Option<Value> {
                match self {
                    $(Self::$variant(items) => items.get(index).copied().map(Value::from),)*
                    Self::Bool(items) => items.get(index).copied().map(Value::from),
                    Self::String(items) => items.get(index).map(Value::from),
                }
            }
        }

        /// Shows the value on one short line, with long strings and arrays cut.
        impl fmt::Display for Value {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(number) => write!(f, "{number}"),)*
                    Self::Bool(flag) => write!(f, "{flag}"),
                    Self::String(text) => match text.char_indices().nth(60) {
                        Some((cut, _)) => write!(f, "{:?}... ({} bytes)", &text[..cut], text.len()),
                        None => write!(f, "{text:?}"),
                    },
                    Self::Array(array) => write!(f, "{array}"),
                }
            }
        }

        $(conversions!($variant $number);)*
    };
}

macro_rules! conversions {
    ($variant:ident $item:ident) => {
        impl From<$item> for Value {
            fn from(item: $item) -> Self {
                Self::$variant(item)
            }
        }

        impl From<Vec<$item>> for Value {
            fn from(items: Vec<$item>) -> Self {
                Self::Array(Array::$variant(items.into_iter().collect()))
            }
        }
    };
}

number_types!(values);
conversions!(Bool bool);
conversions!(String String);

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}

impl From<Strings> for Value {
    fn from(items: Strings) -> Self {
        Self::Array(Array::String(items))
    }
}

impl Value {
    /// Reads an integer of any width. Writers disagree on widths, so readers should not ask for
    /// one.
    pub fn as_integer(&self) -> Option<i128> {
        Some(match *self {
            Self::U8(n) => n.into(),
            Self::I8(n) => n.into(),
            Self::U16(n) => n.into(),
            Self::I16(n) => n.into(),
            Self::U32(n) => n.into(),
            Self::I32(n) => n.into(),
            Self::U64(n) => n.into(),
            Self::I64(n) => n.into(),
            _ => return None,
        })
    }

    /// Reads a number of any type.
    pub fn as_f32(&self) -> Option<f32> {
        match *self {
            Self::F32(x) => Some(x),
            Self::F64(x) => Some(x as f32),
            _ => self.as_integer().map(|n| n as f32),
        }
    }
}

impl Array {
    /// Whether there are no items.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns copies of the items, in order.
    pub fn iter(&self) -> impl Iterator<Item = Value> {
        (0..).map_while(|index| self.get(index))
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 4;
        let items: Vec<_> = self.iter().take(SHOWN).map(|item| item.to_string()).collect();
        match self.len() {
            0..=SHOWN => write!(f, "[{}]", items.join(", ")),
            len => write!(f, "[{}, ... ({len} items)]", items.join(", ")),
        }
    }
}

/// Many strings in two allocations. A vocabulary and its merges are up to a million short strings,
/// which as `String`s would take three times the memory.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Strings {
    text: String,
    ends: Vec<usize>,
}

impl Strings {
    /// Appends a string.
    pub fn push(&mut self, item: &str) {
        self.text.push_str(item);
        self.ends.push(self.text.len());
    }

    /// The number of strings.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether there are no strings.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The string at `index`.
    pub fn get(&self, index: usize) -> Option<&str> {
        (index < self.len()).then(|| self.at(index))
    }

    /// The strings, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> + DoubleEndedIterator + Clone {
        (0..self.len()).map(|index| self.at(index))
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        self.text.shrink_to_fit();
        self.ends.shrink_to_fit();
    }

    fn at(&self, index: usize) -> &str {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.text[start..self.ends[index]]
    }
}

impl<S: AsRef<str>> FromIterator<S> for Strings {
    fn from_iter<I: IntoIterator<Item = S>>(items: I) -> Self {
        let mut strings = Self::default();
        for item in items {
            strings.push(item.as_ref());
        }
        strings.shrink_to_fit();
        strings
    }
}

impl fmt::Debug for Strings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
