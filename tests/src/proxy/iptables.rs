//! kube-proxy's iptables mode, as input for `iptables-restore`.

use super::{NodePort, Rules, SERVICES, Service, digest};

const NAT: &str = "\
    :KUBE-SERVICES -
    :KUBE-NODEPORTS -
    :KUBE-POSTROUTING -
    :KUBE-MARK-MASQ -
    -A PREROUTING -j KUBE-SERVICES
    -A OUTPUT -j KUBE-SERVICES
    -A POSTROUTING -j KUBE-POSTROUTING
    -A KUBE-MARK-MASQ -j MARK --set-xmark 0x4000/0x4000
    -A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN
    -A KUBE-POSTROUTING -j MARK --set-xmark 0x4000/0x0
    -A KUBE-POSTROUTING -j MASQUERADE --random-fully";

const FILTER: &str = "\
    :KUBE-SERVICES -
    :KUBE-EXTERNAL-SERVICES -
    :KUBE-FORWARD -
    -A INPUT -m conntrack --ctstate NEW -j KUBE-EXTERNAL-SERVICES
    -A OUTPUT -m conntrack --ctstate NEW -j KUBE-SERVICES
    -A FORWARD -m conntrack --ctstate NEW -j KUBE-SERVICES
    -A FORWARD -j KUBE-FORWARD";

pub(super) fn render(rules: Rules) -> String {
    let mut nat = vec![NAT.to_owned()];
    let mut filter = vec![FILTER.to_owned()];
    for service in rules.services() {
        if rules.endpoints.is_empty() {
            let note = comment(&format!("{} has no endpoints", service.name));
            filter.push(format!("-A KUBE-SERVICES {} {note} -j REJECT", matcher(service)));
        } else {
            nat.extend(balance(service, rules));
        }
    }

    let shop = &SERVICES[0];
    let node_port = "-p tcp --dport 31443";
    if rules.node_port == NodePort::NoLocalEndpoint {
        let note = comment(&format!("{} has no local endpoints", shop.name));
        let local = "-m addrtype --dst-type LOCAL";
        filter.push(format!("-A KUBE-EXTERNAL-SERVICES {node_port} {note} {local} -j DROP"));
    } else if rules.services && !rules.endpoints.is_empty() {
        let rule = format!("-A KUBE-NODEPORTS {node_port} {}", comment(shop.name));
        nat.push(format!("{rule} -j KUBE-MARK-MASQ\n{rule} -j KUBE-SVC-{}", digest(shop.name)));
    }
    nat.push("-A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS".to_owned());
    let (note, egress) = (comment("leaving the cluster"), rules.egress);
    nat.push(format!("-A POSTROUTING -s {{cluster}} ! -d {{cluster}} {note} {egress}"));

    if rules.drop_invalid {
        filter.push("-A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP".to_owned());
    }
    filter.push("-A KUBE-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT".to_owned());
    format!("*nat\n{}\nCOMMIT\n*filter\n{}\nCOMMIT", nat.join("\n"), filter.join("\n"))
}

fn balance(service: &Service, rules: Rules) -> Vec<String> {
    let Service { name, proto, target, .. } = service;
    let (chain, matcher) = (format!("KUBE-SVC-{}", digest(name)), matcher(service));
    let (named, cluster_ip) = (comment(name), comment(&format!("{name} cluster IP")));
    let mut lines = vec![
        format!(":{chain} -"),
        format!("-A KUBE-SERVICES {matcher} {cluster_ip} -j {chain}"),
        format!("-A {chain} ! -s {{cluster}} {matcher} {cluster_ip} -j KUBE-MARK-MASQ"),
    ];
    for (index, endpoint) in rules.endpoints.iter().enumerate() {
        let leaf = format!("KUBE-SEP-{}", digest((name, endpoint)));
        let turn = match rules.endpoints.len() - index {
            1 => String::new(),
            left => format!("-m statistic --mode nth --every {left} --packet 0"),
        };
        let choice = comment(&format!("{name} -> {endpoint}:{target}"));
        lines.push(format!(":{leaf} -\n-A {chain} {choice} {turn} -j {leaf}"));
        if rules.masquerade_hairpin {
            lines.push(format!("-A {leaf} -s {endpoint} {named} -j KUBE-MARK-MASQ"));
        }
        lines.push(format!("-A {leaf} -p {proto} {named} -j DNAT --to {endpoint}:{target}"));
    }
    lines
}

fn matcher(Service { vip, proto, port, .. }: &Service) -> String {
    format!("-d {vip} -p {proto} --dport {port}")
}

fn comment(text: &str) -> String {
    format!("-m comment --comment \"{text}\"")
}
