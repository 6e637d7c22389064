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

    /// Takes the other names that containerd knows for it too.
    pub fn spelled(text: &str) -> anyhow::Result<Self> {
        let lower = text.to_lowercase();
        match lower.strip_prefix("linux/").unwrap_or(&lower) {
            "amd64" | "amd64/v1" | "x86_64" | "x86-64" => Ok(Self::Amd64),
            "arm64" | "arm64/v8" | "arm64/8" | "aarch64" => Ok(Self::Arm64),
            "linux" => Ok(Self::HOST),
            _ => anyhow::bail!("mlimg builds for linux/amd64 and linux/arm64, and not for `{text}`"),
        }
    }

    /// OCI and Debian use the same names.
    pub fn architecture(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }
}
