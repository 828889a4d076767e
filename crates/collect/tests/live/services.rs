//! What kube-proxy's rules tell.

use tracer_collect::LiveRuleset;
use tracer_model::rule::{Backend, NoEndpoints};
use tracer_netfilter::{DropOrigin, NfHook, PacketInfo, ProxyMode, ServiceFrontend};

use crate::support::*;

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn every_mode_gives_the_same_services() {
    with_services(|ruleset, backend| {
        let services: Vec<_> = ruleset
            .services()
            .iter()
            .map(|s| {
                format!(
                    "{}/{} {:?} {} {:?} {} {:?}",
                    s.namespace, s.name, s.port_name, s.proto, s.address, s.port, s.endpoints
                )
            })
            .collect();
        let expected = [
            r#"shop/empty Some("http") 6 Some(10.32.0.11) 80 []"#,
            r#"shop/far None 6 None 30082 []"#,
            r#"shop/web Some("http") 6 None 30080 [10.8.0.3:8080, 10.8.0.4:8080]"#,
            r#"shop/web Some("http") 6 Some(10.32.0.10) 80 [10.8.0.3:8080, 10.8.0.4:8080]"#,
        ];
        assert_eq!(services, expected, "{backend}");
        let frontends = |all: Vec<ServiceFrontend>| -> Vec<_> {
            all.into_iter().map(|s| (s.namespace, s.name, s.address, s.port)).collect()
        };
        let mut early = None;
        let whole = LiveRuleset::read_services_first(|it| early = Some(frontends(it))).unwrap();
        let can_read_in_part = backend != Backend::IptablesLegacy;
        assert_eq!(early, can_read_in_part.then(|| frontends(ruleset.services())), "{backend}");
        assert_eq!((whole.services(), whole.generation), (ruleset.services(), ruleset.generation));
        assert_eq!(ruleset.cluster_cidrs(), ["10.8.0.0/14".parse().unwrap()]);
        let mode =
            if backend == Backend::Nftables { ProxyMode::Nftables } else { ProxyMode::Iptables };
        assert_eq!(ruleset.proxy_mode(), Some(mode));
    });
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn a_refusal_names_the_service() {
    with_services(|mut ruleset, _| {
        run("ip address add 192.0.2.1/32 dev lo");
        let timeout = std::time::Duration::from_millis(50);
        assert!(std::net::TcpStream::connect_timeout(&at("192.0.2.1:30082"), timeout).is_err());
        let packet = PacketInfo { dst_local: true, ..syn("192.0.2.1:9", "192.0.2.1:30082") };
        let rule_path = ruleset
            .explain_drop(&packet, &[NfHook::Input], DropOrigin::Netfilter)
            .unwrap()
            .rule_path;
        assert_eq!(
            rule_path.no_endpoints,
            Some(NoEndpoints { service: "shop/far".into(), local_only: true })
        );
    });
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn ipvs_mode_explains_masquerade_and_leaves_dnat_open() {
    isolate();
    feed(
        "ipset restore",
        "create KUBE-CLUSTER-IP hash:ip,port\nadd KUBE-CLUSTER-IP 10.32.0.10,tcp:80\n",
    );
    restore(
        "iptables-nft",
        "*nat\n:KUBE-SERVICES - [0:0]\n:KUBE-MARK-MASQ - [0:0]\n:KUBE-LOAD-BALANCER - [0:0]
-A PREROUTING -j KUBE-SERVICES
-A KUBE-SERVICES ! -s 10.8.0.0/14 -m set --match-set KUBE-CLUSTER-IP dst,dst -j KUBE-MARK-MASQ
-A KUBE-SERVICES -m set --match-set KUBE-CLUSTER-IP dst,dst -j ACCEPT
-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
-A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE\nCOMMIT\n",
    );
    let ruleset = LiveRuleset::read().unwrap();
    assert_eq!(ruleset.proxy_mode(), Some(ProxyMode::Ipvs));
    assert_eq!(ruleset.cluster_cidrs(), ["10.8.0.0/14".parse().unwrap()]);
    let packet = translated("192.0.2.9:9", "10.32.0.10:80", "10.8.0.1:9", "10.8.0.3:8080");
    let nat = ruleset.explain_nat(&PacketInfo { dst_local: true, ..packet });
    assert_eq!((nat.dnat, nat.offered), (None, None));
    assert_eq!(nat.snat.unwrap().rule_path.rule.chain, "POSTROUTING");
}
