//! Labels, network policies, and what else only the API server says of pods and services.
//!
//! A label's key and value are replaced as a selector's are, so that each policy selects the same pods afterwards.

use tracer_model::cluster::{
    ClusterPolicies, Container, ContainerExit, Controller, LabelSelector, Labels, NAMESPACE_LABEL,
    NamespacePolicies, PodCondition, PodDetail, PodSelector, Policy, PolicyName, PolicyPeer,
    PolicyPort, PolicyRule, PolicySet, Requirement, SelectedPods, ServiceDetail,
};

use super::{Anonymizer, allowlist::STATUS_WORDS};

impl Anonymizer {
    fn label_key(&self, key: &str) -> String {
        if key == NAMESPACE_LABEL { key.to_owned() } else { self.label_value(key) }
    }

    /// A namespace's name is also a label's value. [`Self::name`] folds letter case, by which two labels can differ.
    fn label_value(&self, value: &str) -> String {
        if value.bytes().any(|it| it.is_ascii_uppercase()) {
            self.scramble(value)
        } else {
            self.name(value)
        }
    }

    pub(super) fn object_labels(&self, labels: Labels) -> Labels {
        labels.iter().map(|(key, value)| (self.label_key(key), self.label_value(value))).collect()
    }

    pub(super) fn label_selector(&self, LabelSelector(all): LabelSelector) -> LabelSelector {
        let requirement = |Requirement { key, values, is_negated }| Requirement {
            key: self.label_key(&key),
            values: values.iter().map(|value| self.label_value(value)).collect(),
            is_negated,
        };
        LabelSelector(all.into_iter().map(requirement).collect())
    }

    /// A kind, a condition or a reason, which a third party's controller may have made up.
    fn status_word(&self, word: String) -> String {
        if STATUS_WORDS.has(&word) { word } else { self.scramble(&word) }
    }

    pub(super) fn pod_detail(&self, detail: PodDetail) -> PodDetail {
        let PodDetail { controller, containers, dns_policy, failing, terminating, has_finished } =
            detail;
        PodDetail {
            controller: controller.map(|Controller { kind, name }| Controller {
                kind: self.status_word(kind),
                name: self.name(&name),
            }),
            containers: containers.into_iter().map(|it| self.container(it)).collect(),
            dns_policy,
            failing: failing.map(|PodCondition { kind, reason, message }| PodCondition {
                kind: self.status_word(kind),
                reason: reason.map(|it| self.status_word(it)),
                message: message.map(|it| self.removed(&it)),
            }),
            terminating,
            has_finished,
        }
    }

    fn container(&self, container: Container) -> Container {
        let Container {
            name,
            ports,
            has_readiness_probe,
            has_pre_stop,
            is_ready,
            restarts,
            started,
            waiting,
            last_exit,
        } = container;
        Container {
            name: self.name(&name),
            ports: ports.into_iter().map(|it| self.endpoint_port(it)).collect(),
            has_readiness_probe,
            has_pre_stop,
            is_ready,
            restarts,
            started,
            waiting: waiting.map(|it| self.status_word(it)),
            last_exit: last_exit.map(|ContainerExit { reason, status, time }| ContainerExit {
                reason: self.status_word(reason),
                status,
                time,
            }),
        }
    }

    pub(super) fn service_detail(&self, detail: ServiceDetail) -> ServiceDetail {
        let ServiceDetail {
            selector,
            source_ranges,
            balancer_addresses,
            is_exposed,
            is_alias,
            has_own_proxy,
            has_slices,
            has_hints,
            changed,
            selected,
        } = detail;
        ServiceDetail {
            selector: self.object_labels(selector),
            source_ranges: self.networks(source_ranges),
            balancer_addresses: self.all(balancer_addresses),
            is_exposed,
            is_alias,
            has_own_proxy,
            has_slices,
            has_hints,
            changed,
            selected: selected.map(|it| *it).map(|SelectedPods { matching, nearest }| {
                Box::new(SelectedPods {
                    matching: matching.into_iter().map(|it| self.pod(it)).collect(),
                    nearest: nearest.map(|it| self.pod(it)),
                })
            }),
        }
    }

    pub(super) fn namespace_policies(
        &self,
        NamespacePolicies { namespace, labels, set }: NamespacePolicies,
    ) -> NamespacePolicies {
        let labels = labels.map(|it| self.object_labels(it));
        NamespacePolicies { namespace: self.name(&namespace), labels, set: self.policy_set(set) }
    }

    pub(super) fn cluster_policies(
        &self,
        ClusterPolicies { set, node_labels }: ClusterPolicies,
    ) -> ClusterPolicies {
        let node_labels =
            node_labels.into_iter().map(|(node, it)| (self.name(&node), self.object_labels(it)));
        ClusterPolicies { set: self.policy_set(set), node_labels: node_labels.collect() }
    }

    fn policy_set(&self, PolicySet { policies, foreign, unread, changed }: PolicySet) -> PolicySet {
        let rules = |all: Vec<PolicyRule>| all.into_iter().map(|it| self.policy_rule(it)).collect();
        let policy = |Policy { name, tier, priority, subject, ingress, egress }| Policy {
            name: self.policy_name(name),
            tier,
            priority,
            subject: self.pod_selector(subject),
            ingress: ingress.map(rules),
            egress: egress.map(rules),
        };
        let foreign = foreign.into_iter().map(|it| self.policy_name(it)).collect();
        PolicySet { policies: policies.into_iter().map(policy).collect(), foreign, unread, changed }
    }

    fn policy_name(&self, PolicyName { kind, namespace, name }: PolicyName) -> PolicyName {
        PolicyName { kind, namespace: namespace.map(|it| self.name(&it)), name: self.name(&name) }
    }

    fn pod_selector(&self, PodSelector { namespaces, pods }: PodSelector) -> PodSelector {
        PodSelector {
            namespaces: namespaces.map(|it| self.label_selector(it)),
            pods: self.label_selector(pods),
        }
    }

    fn policy_rule(&self, PolicyRule { name, action, peers, ports }: PolicyRule) -> PolicyRule {
        let peer = |peer| match peer {
            PolicyPeer::Pods(selector) => PolicyPeer::Pods(self.pod_selector(selector)),
            PolicyPeer::Block { cidr, except } => {
                PolicyPeer::Block { cidr: self.network(cidr), except: self.networks(except) }
            }
            PolicyPeer::Nodes(selector) => PolicyPeer::Nodes(self.label_selector(selector)),
            PolicyPeer::DomainNames => peer,
        };
        let port = |port| match port {
            PolicyPort::Named { proto, name } => {
                PolicyPort::Named { proto, name: self.port(&name) }
            }
            PolicyPort::Range { proto: _, first: _, last: _ } => port,
        };
        PolicyRule {
            name: name.map(|it| self.removed(&it)),
            action,
            peers: peers.into_iter().map(peer).collect(),
            ports: ports.into_iter().map(port).collect(),
        }
    }
}
