//! What a resolver answers, or does not.

use tracer_model::{
    finding::Witness,
    packet::{Dns, Rcode},
};

use super::draft::{Draft, counted};

fn question(witness: &Witness) -> String {
    witness
        .question
        .as_ref()
        .map_or("a query".to_owned(), |dns| format!("{} {}", dns.kind, dns.name))
}

impl Draft<'_> {
    pub(super) fn dns_failure(self, rcode: Rcode) -> Self {
        let (server, question) = (&self.witness.backend, question(self.witness));
        self.question_told()
            .message(format!("{server} answered {rcode} to {question}"))
            .translation()
            .packet("was answered, so the path to the resolver is sound")
            .listener()
            .fix(match rcode {
                Rcode::SERVFAIL => "read the resolver's log: it cannot reach its upstream servers or the API server, or they fail for this name",
                Rcode::REFUSED => "have the resolver serve this name and this client: check its zones, forwarders and access list",
                _ => "read the resolver's log, to see why it does not take this query",
            })
    }

    pub(super) fn dns_ignored(self, answered: &Dns) -> Self {
        let (server, question) = (&self.witness.backend, question(self.witness));
        let is_same_name =
            matches!(&self.witness.question, Some(asked) if asked.name == answered.name);
        self.question_told()
            .message(format!("{server} did not answer {question}, though it answered another query"))
            .translation()
            .packet("was not dropped on this node")
            .seen(format!("at the same moment it answered {answered}"))
            .listener()
            .fix(match is_same_name {
                true => "find what ignores this type of query: the resolver, a server that it forwards to, or a firewall before it",
                false => "read the resolver's log: the server that it asks for this name may not answer",
            })
    }

    pub(super) fn search_path(
        self,
        misses: u64,
        lookups: u64,
        (made, found): &(String, Option<String>),
    ) -> Self {
        let spent = if lookups == 0 {
            String::new()
        } else {
            format!(" in {}", counted(lookups, "lookup"))
        };
        let draft = self
            .question_told()
            .outcome_told()
            .message(format!("search paths cost {}{spent}", counted(misses, "NXDOMAIN answer")))
            .fix("this is harmless but slow: end outside names with a dot, or lower ndots in the pod's dnsConfig");
        match found {
            Some(found) => draft.seen(format!("{made} was tried before {found} was found")),
            None => draft.seen(format!("{made} was one of the names tried")),
        }
    }
}
