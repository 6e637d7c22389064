//! Types that files hold as strings.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::str::FromStr;

use serde::de::Visitor;

/// Gives a type that has `FromStr` and `Display` the same text form in serde and in schemas.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                String::json_schema(generator)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_str($crate::text::Parsed(std::marker::PhantomData))
            }
        }
    };
}
pub(crate) use serde_as_text;

/// Declares a string that is checked when it is read.
macro_rules! checked_text {
    ($name:ident, $expected:literal, $is_valid:expr) => {
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::str::FromStr for $name {
            type Err = anyhow::Error;

            fn from_str(text: &str) -> anyhow::Result<Self> {
                let is_valid: fn(&str) -> bool = $is_valid;
                anyhow::ensure!(is_valid(text), "`{text}` is not {}", $expected);
                Ok(Self(text.to_owned()))
            }
        }

        $crate::text::serde_as_text!($name);
    };
}
pub(crate) use checked_text;

// A path inside an image that is also safe in a line of /etc/passwd.
checked_text!(AbsolutePath, "an absolute path without colons", |text| {
    text.starts_with('/') && !text.contains(|c: char| c == ':' || c.is_control()) && !text.contains("/.wh.")
});

/// Parses inside the visitor, which is where TOML attaches a value's own line to an error.
pub struct Parsed<T>(pub PhantomData<T>);

impl<T: FromStr<Err: Display>> Visitor<'_> for Parsed<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(|error| E::custom(format!("{error:#}")))
    }
}
