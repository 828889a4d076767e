//! Services in kube-proxy's nftables mode, where each frontend is an element of a verdict map.

use super::frontend::{FrontendKey, PortName, Services, endpoints};
use crate::model::{NfTable, RuleVerdict, Word};

pub(super) const TABLE: &str = "kube-proxy";
/// These name the service in each element's comment.
pub(super) const NO_ENDPOINTS: [&str; 2] = ["no-endpoint-services", "no-endpoint-nodeports"];
/// These name it in the chain that each element goes to.
const SERVED: [&str; 2] = ["service-ips", "service-nodeports"];

pub(super) fn collect<'a>(table: &'a NfTable, services: &mut Services<'a>) {
    let sets = SERVED.iter().chain(&NO_ENDPOINTS).filter_map(|name| table.set(name));
    for element in sets.flat_map(|set| &set.elements) {
        let chain = element.verdict.and_then(RuleVerdict::chain);
        let name = chain.and_then(|chain| chain_name(&table[chain].name));
        let name = name.or_else(|| PortName::parse(element.comment.as_deref()?));
        if let Some(key) = name.zip(frontend(&element.key)) {
            services.entry(key).or_default().extend(endpoints(table, chain));
        }
    }
}

/// `[address .] protocol . port`
fn frontend(key: &[u8]) -> Option<FrontendKey> {
    let (address, &[proto, _, _, _, high, low, _, _]) = key.split_last_chunk()?;
    let address = (!address.is_empty()).then(|| Word::new(address).as_ip());
    Some(FrontendKey { address, proto, port: u16::from_be_bytes([high, low]) })
}

/// `service-HASH-namespace/name/protocol/port`, or the same after `external-` or `local-`.
fn chain_name(chain: &str) -> Option<PortName<'_>> {
    let mut parts = chain.splitn(3, '-').nth(2)?.split('/');
    let (namespace, name, _protocol) = (parts.next()?, parts.next()?, parts.next()?);
    Some(PortName { namespace, name, port: parts.next().filter(|port| !port.is_empty()) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_service_from_a_chain_name() {
        let dns = PortName { namespace: "kube-system", name: "kube-dns", port: Some("dns-tcp") };
        assert_eq!(chain_name("service-NWBZK7IH-kube-system/kube-dns/tcp/dns-tcp"), Some(dns));
        assert_eq!(
            chain_name("local-NWBZK7IH-kube-system/kube-dns/tcp/"),
            Some(PortName { port: None, ..dns })
        );
        assert_eq!(chain_name("reject-chain"), None);
    }
}
