//! The platforms that an image can be for.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, JsonSchema, derive_more::Display,
)]
#[display("linux/{}", self.architecture())]
pub enum Platform {
    #[serde(rename = "linux/amd64")]
    #[value(name = "linux/amd64")]
    Amd64,
    #[serde(rename = "linux/arm64")]
    #[value(name = "linux/arm64")]
    Arm64,
}

impl Platform {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// OCI and Debian use the same names.
    pub fn architecture(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }
}
