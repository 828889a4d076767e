//! What the user asked to trace.

use tracer_model::{
    cluster::{Group, Members, Query, Target},
    filter::{Expression, Filter, Host, Lists},
};

use super::Anonymizer;

impl Anonymizer {
    pub(super) fn filter(&self, filter: Filter) -> Filter {
        let Filter { targets, only, except, expression, drops } = filter;
        Filter {
            targets: targets.into_iter().map(|target| self.target(target)).collect(),
            only: self.lists(only),
            except: self.lists(except),
            expression: expression
                .map(|it| Expression { text: self.removed(&it.text), program: Vec::new() }),
            drops,
        }
    }

    fn lists(&self, Lists { src, dst, ports, protos, interfaces }: Lists) -> Lists {
        let host = |host| match host {
            Host::Net(net) => Host::Net(self.network(net)),
            Host::Name(name) => Host::Name(self.target(name)),
        };
        Lists {
            src: src.into_iter().map(host).collect(),
            dst: dst.into_iter().map(host).collect(),
            ports,
            protos,
            interfaces: interfaces.iter().map(|name| self.interface(name)).collect(),
        }
    }

    fn pod_group(&self, Group { namespace, members, port }: Group) -> Group {
        Group {
            namespace: namespace.map(|namespace| self.name(&namespace)),
            members: match members {
                Members::All => Members::All,
                Members::Of(workload, name) => Members::Of(workload, self.name(&name)),
                Members::Labelled(selector) => Members::Labelled(self.label_selector(selector)),
            },
            port: port.map(|port| self.port_ref(port)),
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
            Target::Group(group) => Target::Group(self.pod_group(group)),
            Target::Member(host, it) => Target::Member(self.name(&host), query(it)),
        }
    }
}

#[cfg(test)]
mod tests {
    use tracer_model::record::{MissingProbe, ProbeScope, Probes, Record, Start};

    use super::*;
    use crate::anonymize::keyed;

    #[test]
    fn a_start_names_nothing_of_what_was_asked_for() {
        let targets = "svc/payroll:postgres pod/payroll-0 payroll-1.payroll.finance.svc 10.20.30.40 deploy/payroll ns/finance";
        let hosts = |text| Host::parse(text, Some("finance")).unwrap();
        let lists = Lists {
            src: hosts("10.20.30.0/24"),
            dst: hosts("10.20.30.0/25,sts/payroll"),
            interfaces: vec!["wg-acme".to_owned()],
            ..Lists::default()
        };
        let mut filter = Filter {
            targets: Target::parse_list(targets, Some("finance")).unwrap(),
            only: lists.clone(),
            except: lists,
            expression: Some(Expression {
                text: "host 10.20.30.40 or payroll".to_owned(),
                program: Vec::new(),
            }),
            drops: false,
        };
        let members = Members::Labelled("acme=payroll".parse().unwrap());
        filter.targets.push(Target::Group(Group { namespace: None, members, port: None }));
        let missing =
            MissingProbe::at(ProbeScope::Link("wg-acme".to_owned()), "wg-acme is busy".to_owned());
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
