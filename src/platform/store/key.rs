//! The keys under which the store remembers results. Each is a type, which fixes the type of its result.

use std::marker::PhantomData;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer};

use super::Digest;

pub trait Key: Serialize + Sized {
    /// Starts the name of each memo's file.
    const KIND: &'static str;
    type Value: Serialize + DeserializeOwned;

    /// A key for the same kind of result that borrows nothing. It does not find what `self` finds.
    fn hashed(&self) -> Result<Hashed<Self>> {
        Ok(Hashed { digest: Digest::of_value(self)?, key: PhantomData })
    }
}

pub struct Hashed<K> {
    pub digest: Digest,
    key: PhantomData<fn() -> K>,
}

impl<K> Serialize for Hashed<K> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.digest.serialize(serializer)
    }
}

impl<K: Key> Key for Hashed<K> {
    const KIND: &'static str = K::KIND;
    type Value = K::Value;
}

/// Declares a [`Key`], as in `struct Name: "kind" => Value { fields }`.
///
/// Every field is hashed, in order and without its name. So a field can be renamed, and stored results are still found.
macro_rules! key {
    (
        $(#[$about:meta])*
        $visibility:vis struct $name:ident $(<$lifetime:lifetime>)?: $kind:literal => $value:ty {
            $($(#[$about_field:meta])* $field:ident: $type:ty),+ $(,)?
        }
    ) => {
        $(#[$about])*
        $visibility struct $name $(<$lifetime>)? {
            $($(#[$about_field])* pub $field: $type),+
        }

        impl $(<$lifetime>)? serde::Serialize for $name $(<$lifetime>)? {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serde::Serialize::serialize(&($(&self.$field),+), serializer)
            }
        }

        impl $(<$lifetime>)? $crate::platform::store::Key for $name $(<$lifetime>)? {
            const KIND: &'static str = $kind;
            type Value = $value;
        }
    };
}

pub(crate) use key;
