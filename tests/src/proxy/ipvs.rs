//! kube-proxy's IPVS mode: the node owns the service addresses, and IPVS balances them.

use anyhow::Result;

use super::{Rules, Service};
use crate::lab::Host;

pub(super) fn apply(node: &Host, rules: Rules) -> Result<()> {
    if !node.run("ip -brief link")?.contains("kube-ipvs0") {
        node.ip("link add kube-ipvs0 type dummy
             addr add {shop} dev kube-ipvs0
             addr add {resolver} dev kube-ipvs0")?;
        node.sysctl("ipv4/vs/conntrack=1")?;
        // As on a real node, a stateful rule keeps conntrack running beside IPVS.
        let stateful = "-A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT";
        node.run(&format!("{{ip}}tables-nft {stateful}"))?;
    }
    let mut lines = vec!["-C".to_owned()];
    for Service { proto, vip, port, target, .. } in rules.services() {
        let service = format!("--{proto}-service {vip}:{port}");
        lines.push(format!("-A {service} -s rr"));
        let real_server = |endpoint| format!("-a {service} -r {endpoint}:{target} -m");
        lines.extend(rules.endpoints.iter().map(real_server));
    }
    node.feed("ipvsadm --restore", &lines.join("\n")).map(drop)
}
