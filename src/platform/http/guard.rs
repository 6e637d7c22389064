//! Keeps a step's requests from link-local addresses, where clouds serve a machine's credentials.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr, ToSocketAddrs};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};

use crate::report::Problem;

/// AWS's metadata service is not link-local over IPv6.
const METADATA: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);

pub fn check(address: IpAddr) -> Result<(), Problem> {
    let is_refused = match address.to_canonical() {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local() || address == METADATA,
    };
    let problem = Problem::failed(format!("{address} is link-local, which a step may not reach"));
    if is_refused { Err(problem.hint("give the step what it needs from there as a secret")) } else { Ok(()) }
}

/// The resolver's refusal, if that is the cause.
pub fn refusal_in(error: anyhow::Error) -> anyhow::Error {
    error.chain().find_map(|cause| cause.downcast_ref::<Problem>().cloned()).map_or(error, Into::into)
}

/// Checks the very addresses that are connected to, as a name can lead elsewhere each time.
pub struct Resolver {
    /// The names that are not looked up.
    pub hosts: BTreeMap<String, IpAddr>,
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let host = self.hosts.get(name.as_str()).map_or(name.as_str().to_owned(), IpAddr::to_string);
        Box::pin(async move {
            let addresses = tokio::task::spawn_blocking(move || (host, 0).to_socket_addrs()).await??;
            addresses.as_slice().iter().try_for_each(|address| check(address.ip()))?;
            Ok(Box::new(addresses) as Addrs)
        })
    }
}

#[test]
fn link_local_addresses_are_refused_in_every_spelling() {
    let is_refused = |text: &str| check(text.parse().unwrap()).is_err();
    assert!(["169.254.0.7", "::ffff:169.254.0.7", "fe80::1"].into_iter().all(is_refused));
    assert!(!["127.0.0.1", "10.0.0.1", "::1"].into_iter().any(is_refused));
}
