//! Where addresses that tenants write may lead.

use std::net::{IpAddr, Ipv6Addr};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Client, ClientBuilder, Url, redirect};

/// Amazon's metadata service, which is not link-local in IPv6.
const METADATA_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);

#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Egress {
    /// Let users' objects point at loopback and link-local addresses, which include cloud metadata services.
    #[arg(long)]
    allow_local_addresses: bool,
}

/// The addresses that are checked are the ones that are then used, so DNS cannot change its answer in between.
impl Resolve for Egress {
    fn resolve(&self, name: Name) -> Resolving {
        let egress = *self;
        Box::pin(async move {
            let addresses: Vec<_> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            match addresses.iter().find_map(|address| egress.objection(address.ip())) {
                Some(objection) => Err(objection.into()),
                None => Ok(Box::new(addresses.into_iter()) as Addrs),
            }
        })
    }
}

impl Egress {
    /// For addresses that the operator wrote.
    pub const ANYWHERE: Self = Self { allow_local_addresses: true };

    /// It checks names, and follows no redirect. An address needs no look-up, so check each URL with [`Self::check`].
    pub fn client(self) -> ClientBuilder {
        Client::builder().user_agent("drover").redirect(redirect::Policy::none()).dns_resolver(self)
    }

    /// For a request that carries no login.
    pub fn redirects(self) -> redirect::Policy {
        redirect::Policy::custom(move |hop| match self.check(hop.url()) {
            Err(objection) => hop.error(objection),
            Ok(()) => redirect::Policy::default().redirect(hop),
        })
    }

    pub fn check(self, url: &Url) -> Result<(), String> {
        let literal = url.host_str().and_then(|host| host.trim_matches(['[', ']']).parse().ok());
        literal.and_then(|address| self.objection(address)).map_or(Ok(()), Err)
    }

    pub fn objection(self, address: IpAddr) -> Option<String> {
        let is_local = match address.to_canonical() {
            IpAddr::V4(v4) => v4.is_loopback() || v4.is_link_local() || v4.octets()[0] == 0,
            IpAddr::V6(v6) => {
                v6.is_loopback() || v6.is_unicast_link_local() || v6.is_unspecified() || v6 == METADATA_V6
            }
        };
        (is_local && !self.allow_local_addresses)
            .then(|| format!("{address} is loopback or link-local, which needs the flag --allow-local-addresses"))
    }
}

/// Why a request failed. The layers above say only that it did, and may show a URL with a secret in it.
pub fn innermost(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), innermost)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_local_addresses_need_the_operators_leave() {
        let refuses = |allow_local_addresses, text: &str| {
            Egress { allow_local_addresses }.objection(text.parse().unwrap()).is_some()
        };
        for local in
            ["127.1.2.3", "0.0.0.0", "169.254.169.254", "::1", "::", "fe80::1", "::ffff:127.0.0.1", "fd00:ec2::254"]
        {
            assert!(refuses(false, local) && !refuses(true, local), "{local}");
        }
        assert!(!["10.0.0.1", "192.0.2.1", "fd00::1"].iter().any(|text| refuses(false, text)));
        for url in ["http://2130706433/", "http://0x7f.1/", "https://[::1]:8/"] {
            assert!(Egress::default().check(&url.parse().unwrap()).is_err(), "{url}");
        }
    }
}
