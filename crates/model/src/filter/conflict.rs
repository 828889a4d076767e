//! Filters that no packet can meet.

use ipnet::IpNet;

use super::{Filter, Host, Ports};
use crate::{cluster::Target, net::Proto};

impl Filter {
    /// Why nothing can match, if that shows without a look at the node.
    pub fn conflict(&self) -> Option<String> {
        self.ports_without_protocol().or_else(|| self.mixed_families()).or_else(|| {
            self.all_left_out().map(|option| format!("every value of {option} is also left out"))
        })
    }

    fn ports_without_protocol(&self) -> Option<String> {
        const WITHOUT_PORTS: [Proto; 6] =
            [Proto::ICMP, Proto::ICMP6, Proto::IPIP, Proto::IPV6, Proto::GRE, Proto::ESP];
        let needs_ports = !self.only.ports.is_empty() || is_all(&self.targets, Target::has_port);
        let lacks_ports = is_all(&self.only.protos, |proto| WITHOUT_PORTS.contains(proto));
        (needs_ports && lacks_ports).then(|| format!("{} has no ports", self.only.protos[0]))
    }

    fn mixed_families(&self) -> Option<String> {
        let can_be = |ipv6: bool| {
            let is_other = |net: &IpNet| net.addr().is_ipv6() != ipv6;
            let is_other_host = |host: &Host| matches!(host, Host::Net(net) if is_other(net));
            let is_other_target = |target: &Target| match target {
                Target::Address(address, _) => address.is_ipv6() != ipv6,
                Target::Network(net) => is_other(net),
                _ => false,
            };
            !(is_all(&self.targets, is_other_target)
                || is_all(&self.only.src, is_other_host)
                || is_all(&self.only.dst, is_other_host)
                || is_all(&self.only.protos, |&proto| proto == Proto::ICMP6 && !ipv6))
        };
        let is_mixed = !can_be(false) && !can_be(true);
        is_mixed.then(|| "one part is for IPv4 only, and another for IPv6".to_owned())
    }

    fn all_left_out(&self) -> Option<&'static str> {
        let (only, except) = (&self.only, &self.except);
        let is_host_out = |host: &Host, list: &[Host]| {
            list.iter().any(|out| match (out, host) {
                (Host::Net(out), Host::Net(net)) => out.contains(net),
                _ => out == host,
            })
        };
        let are_ports_out = |ports: &Ports| {
            ports.range().all(|port| except.ports.iter().any(|out| out.range().contains(&port)))
        };
        let options = [
            ("--src", is_all(&only.src, |host| is_host_out(host, &except.src))),
            ("--dst", is_all(&only.dst, |host| is_host_out(host, &except.dst))),
            ("--port", is_all(&only.ports, are_ports_out)),
            ("--proto", is_all(&only.protos, |proto| except.protos.contains(proto))),
            ("--interface", is_all(&only.interfaces, |name| except.interfaces.contains(name))),
        ];
        options.into_iter().find(|(_, is_out)| *is_out).map(|(option, _)| option)
    }
}

/// Whether there are values, and all of them pass.
fn is_all<T>(values: &[T], test: impl Fn(&T) -> bool) -> bool {
    !values.is_empty() && values.iter().all(test)
}
