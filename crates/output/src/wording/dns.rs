//! What a resolver answers, or does not.

use tracer_model::{
    finding::{FailedLookup, Witness},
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
        (made, found): &(String, String),
    ) -> Self {
        self.question_told()
            .outcome_told()
            .message(format!("search paths cost {} in {}", counted(misses, "NXDOMAIN answer"), counted(lookups, "lookup")))
            .seen(format!("{made} was tried before {found} was found"))
            .fix("this is harmless but slow: end outside names with a dot, or lower ndots in the pod's dnsConfig")
    }

    pub(super) fn name_not_found(self, FailedLookup { name, search }: &FailedLookup) -> Self {
        let Witness { client, service, .. } = self.witness;
        let client =
            client.name.as_ref().map_or(client.at.address.to_string(), ToString::to_string);
        self.question_told()
            .message(format!("{client} looked up {name}, which does not exist"))
            .seen(format!("{service} answered NXDOMAIN to every name that was tried"))
            .seen((!search.is_empty()).then(|| format!("the search path is {}", search.join(" "))))
            .fix("correct the name, or make the service or the record that it should have; a program that only probes for it needs nothing")
    }
}
