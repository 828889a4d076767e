//! kube-proxy's nftables mode, as a script for `nft`.

use super::{Rules, Service, digest};

const TABLE: &str = "{ip} kube-proxy";

const SKELETON: &str = "
    add table {ip} kube-proxy
    delete table {ip} kube-proxy
    table {ip} kube-proxy {
        map service-ips { type {ipv}_addr . inet_proto . inet_service : verdict; }
        map no-endpoint-services { type {ipv}_addr . inet_proto . inet_service : verdict; }
        chain services { {ip} daddr . meta l4proto . th dport vmap @service-ips; }
        chain mark-for-masquerade { meta mark set meta mark | 0x4000; }
        chain reject-chain { reject; }
        chain service-endpoints-check {
            {ip} daddr . meta l4proto . th dport vmap @no-endpoint-services
        }
        chain nat-prerouting { type nat hook prerouting priority -100; jump services; }
        chain nat-output { type nat hook output priority -100; jump services; }
        chain nat-postrouting {
            type nat hook postrouting priority 100
            meta mark & 0x4000 != 0 meta mark set meta mark ^ 0x4000 masquerade fully-random
            {ip} saddr {cluster} {ip} daddr != {cluster} masquerade
        }
        chain filter-forward {
            type filter hook forward priority -110
            ct state new jump service-endpoints-check
        }
    }";

pub(super) fn render(rules: Rules) -> String {
    let mut lines = vec![SKELETON.to_owned()];
    if rules.drop_invalid {
        lines.push(format!("add rule {TABLE} filter-forward ct state invalid drop"));
    }
    for service in rules.services() {
        let Service { name, proto, vip, port, .. } = service;
        let key = format!("{vip} . {proto} . {port}");
        if rules.endpoints.is_empty() {
            let element = format!("{key} comment \"{name}\" : goto reject-chain");
            lines.push(format!("add element {TABLE} no-endpoint-services {{ {element} }}"));
        } else {
            let chain = balance(service, rules, &mut lines);
            lines.push(format!("add element {TABLE} service-ips {{ {key} : goto {chain} }}"));
        }
    }
    lines.join("\n")
}

/// Adds a service's chains, and returns the name of the first.
fn balance(service: &Service, rules: Rules, lines: &mut Vec<String>) -> String {
    let Service { name, proto, target, .. } = service;
    let path = name.replace(':', &format!("/{proto}/"));
    let chain = format!("service-{}-{path}", &digest(name)[..8]);
    let mut turns = Vec::new();
    for (index, endpoint) in rules.endpoints.iter().enumerate() {
        let leaf = format!("endpoint-{}-{path}", &digest((name, endpoint))[..8]);
        lines.push(format!("add chain {TABLE} {leaf}"));
        let rule = format!("add rule {TABLE} {leaf}");
        if rules.masquerade_hairpin {
            lines.push(format!("{rule} {{ip}} saddr {endpoint} jump mark-for-masquerade"));
        }
        lines.push(format!("{rule} meta l4proto {proto} dnat to {endpoint}:{target}"));
        turns.push(format!("{index} : goto {leaf}"));
    }
    let (count, turns) = (turns.len(), turns.join(", "));
    lines.push(format!(
        "add chain {TABLE} {chain}
         add rule {TABLE} {chain} {{ip}} saddr != {{cluster}} jump mark-for-masquerade
         add rule {TABLE} {chain} numgen inc mod {count} vmap {{ {turns} }}"
    ));
    chain
}
