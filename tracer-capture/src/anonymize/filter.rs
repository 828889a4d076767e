//! What the user asked to trace.

use ipnet::IpNet;
use tracer_model::{
    cluster::{Query, Target},
    filter::Filter,
};

use super::Anonymizer;

impl Anonymizer {
    pub(super) fn filter(&self, filter: Filter) -> Filter {
        let nets = |nets: Vec<IpNet>| nets.into_iter().map(|net| self.network(net)).collect();
        Filter {
            targets: filter.targets.into_iter().map(|target| self.target(target)).collect(),
            src: nets(filter.src),
            dst: nets(filter.dst),
            ports: filter.ports,
            protos: filter.protos,
            interfaces: filter.interfaces.iter().map(|name| self.interface(name)).collect(),
            drops: filter.drops,
        }
    }

    fn target(&self, target: Target) -> Target {
        let query = |Query { namespace, name, port }| Query {
            namespace: namespace.map(|namespace| self.name(&namespace)),
            name: self.name(&name),
            port: port.map(|port| self.port_ref(port)),
        };
        match target {
            Target::Address(address, port) => Target::Address(self.address(address), port),
            Target::Network(net) => Target::Network(self.network(net)),
            Target::Pod(it) => Target::Pod(query(it)),
            Target::Service(it) => Target::Service(query(it)),
            Target::Either(it) => Target::Either(query(it)),
            Target::Member(host, it) => Target::Member(self.name(&host), query(it)),
        }
    }
}

#[cfg(test)]
mod tests {
    use tracer_model::record::{MissingProbe, Probes, Record, Site, Start};

    use super::*;
    use crate::anonymize::keyed;

    #[test]
    fn a_start_names_nothing_of_what_was_asked_for() {
        let targets =
            "svc/payroll:postgres pod/payroll-0 payroll-1.payroll.finance.svc 10.20.30.40";
        let filter = Filter {
            targets: Target::parse_list(targets, Some("finance")).unwrap(),
            src: vec!["10.20.30.0/24".parse().unwrap()],
            dst: vec!["10.20.30.0/25".parse().unwrap()],
            interfaces: vec!["wg-acme".to_owned()],
            ..Filter::default()
        };
        let missing =
            MissingProbe::at(Site::Link("wg-acme".to_owned()), "wg-acme is busy".to_owned());
        let start = Start {
            node: "rack7.acme".to_owned(),
            subject: filter.describe(),
            probes: Probes { attached: Vec::new(), missing: vec![missing] },
            ..Start::default()
        };
        for filter in [Some(filter), None] {
            let text =
                format!("{:?}", keyed(1).record(Record::Start(Start { filter, ..start.clone() })));
            assert!(text.contains("(anonymized)"), "{text}");
            for secret in ["payroll", "finance", "postgres", "10.20.30", "acme", "rack7"] {
                assert!(!text.contains(secret), "{secret} is left in {text}");
            }
        }
    }
}
