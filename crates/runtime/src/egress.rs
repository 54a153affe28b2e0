//! Where addresses that tenants write may lead.

use std::net::{IpAddr, Ipv6Addr};

/// Amazon's metadata service, which is not link-local in IPv6.
const METADATA_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);

#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Egress {
    /// Let users' objects point at loopback and link-local addresses, which include cloud metadata services.
    #[arg(long)]
    allow_local_addresses: bool,
}

impl Egress {
    pub fn objection(self, address: IpAddr) -> Option<String> {
        let is_local = match address.to_canonical() {
            IpAddr::V4(v4) => v4.is_loopback() || v4.is_link_local() || v4.octets()[0] == 0,
            IpAddr::V6(v6) => {
                v6.is_loopback() || v6.is_unicast_link_local() || v6.is_unspecified() || v6 == METADATA_V6
            }
        };
        (is_local && !self.allow_local_addresses).then(|| {
            format!("{address} is loopback or link-local, which needs the controller's --allow-local-addresses")
        })
    }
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
    }
}
