//! A key that may be written in several forms, such as bytes or a text.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// The value as it is written. Whoever reads the key refuses the forms that it does not have.
pub enum Mixed<T = IgnoredAny> {
    Number(i64),
    Text(String),
    Bytes(Vec<u8>),
    Table(T),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Mixed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Any<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Any<T> {
            type Value = Mixed<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a whole number, a text, a list of bytes or a table")
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Mixed<T>, E> {
                Ok(Mixed::Number(number))
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Mixed<T>, E> {
                Ok(Mixed::Text(text.to_owned()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Mixed<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list)).map(Mixed::Bytes)
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Mixed<T>, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map)).map(Mixed::Table)
            }
        }

        deserializer.deserialize_any(Any(PhantomData))
    }
}

/// Bytes, written as a list or as a text.
#[derive(Clone, Default)]
pub struct Bytes(pub Vec<u8>);

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match <Mixed>::deserialize(deserializer)? {
            Mixed::Text(text) => Ok(Self(text.into_bytes())),
            Mixed::Bytes(bytes) => Ok(Self(bytes)),
            _ => Err(de::Error::custom("expected a list of bytes, such as [0x0D], or a text")),
        }
    }
}

/// A number that is a table's key, in decimal or after `0x`.
pub fn number_in_key(key: &str) -> Option<i64> {
    let hex = key.strip_prefix("0x").or(key.strip_prefix("0X"));
    hex.map_or_else(|| key.parse(), |hex| i64::from_str_radix(hex, 16)).ok()
}
