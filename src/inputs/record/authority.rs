//! The certificate authority that one run of a step trusts. Its key never leaves this process's memory.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use sha1::{Digest, Sha1};

use crate::machine::sandbox::{Certificate, checksum_of_keystore};
use crate::platform::held;

/// In lower case, as OpenSSL hashes it.
const NAME: &str = "mlimg recording";

pub struct Authority {
    own: rcgen::Certificate,
    issuer: Issuer<'static, KeyPair>,
    hosts: Mutex<BTreeMap<String, Arc<ServerConfig>>>,
}

impl Authority {
    pub fn new() -> Result<Self> {
        let (mut wishes, key) = (CertificateParams::default(), KeyPair::generate()?);
        wishes.distinguished_name.push(DnType::CommonName, NAME);
        wishes.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        wishes.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Self { own: wishes.self_signed(&key)?, issuer: Issuer::new(wishes, key), hosts: Mutex::default() })
    }

    pub fn certificate(&self) -> Certificate {
        Certificate { pem: self.own.pem(), hashed_name: hashed_name(), keystore: keystore(self.own.der()) }
    }

    pub fn pose_as(&self, host: &str) -> Result<Arc<ServerConfig>> {
        if let Some(known) = held(&self.hosts).get(host) {
            return Ok(known.clone());
        }
        let (mut wishes, key) = (CertificateParams::new([host.to_owned()])?, KeyPair::generate()?);
        wishes.distinguished_name.push(DnType::CommonName, "mlimg proxy");
        wishes.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 refuses a certificate without it.
        wishes.use_authority_key_identifier_extension = true;
        let chain = vec![wishes.signed_by(&key, &self.issuer)?.der().clone()];
        let config = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
        Ok(held(&self.hosts).entry(host.to_owned()).or_insert(Arc::new(config)).clone())
    }
}

/// The start of the SHA-1 of the subject in DER: a set with one pair, of `commonName` and its text.
fn hashed_name() -> String {
    let length = NAME.len() as u8;
    let start = [0x31, length + 9, 0x30, length + 7, 0x06, 0x03, 0x55, 0x04, 0x03, 0x0C, length];
    let hash = Sha1::digest([&start, NAME.as_bytes()].concat());
    format!("{:08x}.0", u32::from_le_bytes([hash[0], hash[1], hash[2], hash[3]]))
}

/// A JKS file with one trusted certificate, under Java's usual password.
fn keystore(certificate: &[u8]) -> Vec<u8> {
    const MAGIC: u32 = 0xFEED_FEED;
    const VERSION: u32 = 2;
    const TRUSTED_ENTRY: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut bytes = [MAGIC, VERSION, 1, TRUSTED_ENTRY].map(u32::to_be_bytes).concat();
    bytes.extend(text(NAME));
    // When the entry was made.
    bytes.extend(0u64.to_be_bytes());
    bytes.extend(text("X.509"));
    bytes.extend((certificate.len() as u32).to_be_bytes());
    bytes.extend(certificate);
    bytes.extend(checksum_of_keystore(&bytes));
    bytes
}
