//! The certificate authority that one run of a step trusts. Its key never leaves this process's memory.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;

use crate::util::held;

pub struct Authority {
    pub pem: String,
    issuer: Issuer<'static, KeyPair>,
    hosts: Mutex<BTreeMap<String, Arc<ServerConfig>>>,
}

impl Authority {
    pub fn new() -> Result<Self> {
        let (mut wishes, key) = (CertificateParams::default(), KeyPair::generate()?);
        wishes.distinguished_name.push(DnType::CommonName, "mlimg recording");
        wishes.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        wishes.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Self { pem: wishes.self_signed(&key)?.pem(), issuer: Issuer::new(wishes, key), hosts: Mutex::default() })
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
