//! Open vSwitch's flows, and OVN's.

use tracer_model::record::{
    Acl, AclOwner, FlowAuthor, LoadBalancer, LogicalFlow, OpenFlow, OvsEnd, OvsVerdict,
};

use super::{Anonymizer, allowlist::OPENFLOW, key::HashDomain};

impl Anonymizer {
    pub(super) fn ovs_verdict(&self, verdict: OvsVerdict) -> OvsVerdict {
        let OvsVerdict { bridge, table, flow, end, logical_flow, author } = verdict;
        OvsVerdict {
            bridge: self.interface(&bridge),
            table,
            // A cookie can be the hash of a name.
            flow: flow.map(|OpenFlow { priority, matches, cookie, actions }| OpenFlow {
                priority,
                matches: self.flow_text(&matches),
                cookie: if cookie == 0 {
                    0
                } else {
                    self.key.hash(HashDomain::Text, &[&cookie.to_be_bytes()]) >> 32
                },
                actions: self.flow_text(&actions),
            }),
            end: match end {
                OvsEnd::Failed(words) => OvsEnd::Failed(self.flow_text(&words)),
                OvsEnd::Drop | OvsEnd::TableMiss | OvsEnd::Controller | OvsEnd::Unresolved => end,
            },
            logical_flow: logical_flow.map(|LogicalFlow { stage, priority, matches, actions }| {
                LogicalFlow {
                    stage: self.flow_text(&stage),
                    priority,
                    matches: self.flow_text(&matches),
                    actions: self.flow_text(&actions),
                }
            }),
            author: author.map(|author| match author {
                FlowAuthor::Acl(acl) => FlowAuthor::Acl(self.acl(acl)),
                FlowAuthor::EmptyLoadBalancer(it) => {
                    FlowAuthor::EmptyLoadBalancer(self.load_balancer(it))
                }
            }),
        }
    }

    pub(super) fn load_balancer(&self, balancer: LoadBalancer) -> LoadBalancer {
        let LoadBalancer { address, name, service } = balancer;
        let service = service.map(|service| self.object_name(service));
        LoadBalancer { address: self.endpoint(address), name: self.removed(&name), service }
    }

    fn acl(&self, Acl { name, matches, rejects, owner }: Acl) -> Acl {
        let owner = owner.map(|owner| match owner {
            AclOwner::NetworkPolicy(policy) => AclOwner::NetworkPolicy(self.object_name(policy)),
            AclOwner::DefaultDeny(namespace) => AclOwner::DefaultDeny(self.name(&namespace)),
            AclOwner::Other { kind, name } => {
                AclOwner::Other { kind: self.flow_text(&kind), name: self.name(&name) }
            }
        });
        let name = name.map(|name| self.removed(&name));
        Acl { name, matches: self.flow_text(&matches), rejects, owner }
    }

    /// A match or a list of actions. Its syntax is kept, and each value is replaced as in a rule.
    fn flow_text(&self, text: &str) -> String {
        let is_between =
            |letter: char| letter.is_whitespace() || "=,;(){}[]\"!&|<>@$".contains(letter);
        let piece = |piece: &str| {
            let word = piece.trim_end_matches(is_between);
            self.flow_word(word) + &piece[word.len()..]
        };
        text.split_inclusive(is_between).map(piece).collect()
    }

    fn flow_word(&self, word: &str) -> String {
        let is_syntax = |word: &str| {
            let mut parts = word
                .split(['_', '.', '-', '+'])
                .map(|it| it.trim_end_matches(|it: char| it.is_ascii_digit()));
            word.contains(char::is_alphabetic)
                && parts.all(|part| part.is_empty() || OPENFLOW.has(part))
        };
        match word.split_once(':') {
            _ if is_syntax(word) => word.to_owned(),
            // An action, such as `output:2` or `set_field:192.0.2.1`.
            Some((action, value)) if is_syntax(action) => {
                format!("{action}:{}", self.values(value, false))
            }
            _ => self.values(word, false),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::anonymize::keyed;

    #[test]
    fn a_flow_keeps_its_syntax_and_loses_its_addresses_and_names() {
        let it = keyed(1);
        let [v4, v6] = ["10.1.2.3", "fd00::7"].map(|text| it.address(text.parse().unwrap()));
        assert_eq!(
            it.flow_text(
                "ct_state=+new-est,tcp,reg15=0x2,nw_dst=10.1.2.3,ipv6_src=fd00::7,tp_dst=80"
            ),
            format!("ct_state=+new-est,tcp,reg15=0x2,nw_dst={v4},ipv6_src={v6},tp_dst=80")
        );
        assert_eq!(
            it.flow_text("set_field:10.1.2.3->tun_dst,output:1"),
            format!("set_field:{v4}->tun_dst,output:1")
        );
        for (text, secret) in [
            ("outport == \"payroll_db\" && ip4.src == $payroll", "payroll"),
            ("load:0xa010203->NXM_NX_REG3[]", "a010203"),
            ("dl_dst=0a:58:0a:01:02:03", "01:02:03"),
        ] {
            assert!(!it.flow_text(text).contains(secret), "{}", it.flow_text(text));
        }
    }
}
