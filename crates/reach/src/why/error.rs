//! Why a question cannot be answered as it stands. Each message ends with what to run or type next.

use std::net::IpAddr;

use tracer_model::{
    cluster::{ObjectName, TargetError, Unresolved},
    net::{Endpoint, Proto},
};

#[derive(Debug, thiserror::Error)]
pub enum QuestionError {
    #[error(transparent)]
    Target(#[from] TargetError),
    #[error(transparent)]
    Unresolved(#[from] Unresolved),
    #[error(
        "{0:?} is more than one end; give one FROM and one TO, and ask again for each other pair"
    )]
    Several(String),
    #[error("{0} is a network; give one address in it")]
    Network(String),
    #[error(
        "{0} is a service, and makes no calls; give one of its pods as FROM, or swap FROM and TO"
    )]
    ServiceAsClient(String),
    #[error(
        "only tcp, udp and icmp can be asked about, and not {0}; leave --proto out, or trace it with `viptrace --proto {0}`"
    )]
    Protocol(Proto),
    #[error(
        "{client} is on {}, and not on {known}. Run `kubectl viptrace why {question}`, or take a snapshot there with \
         `viptrace check -w FILE`, and add it with -r",
        node.as_ref().map_or("another node".to_owned(), |it| format!("node {it}"))
    )]
    OtherNode { client: String, node: Option<String>, known: String, question: String },
    #[error(
        "neither {client} nor {to} is an address on {known}. Take a snapshot on the client's node with `viptrace check -w \
         FILE` and give it with -r, or run `kubectl viptrace why {question}`"
    )]
    NeitherEnd { client: IpAddr, to: IpAddr, known: String, question: String },
    #[error(
        "no pod on {known} has the address of {client}; see if it still runs, with `kubectl get pods -A -o wide`"
    )]
    NoSuchPod { client: String, known: String },
    #[error("`node` could be any of {known}; say which is meant, as in node/NAME")]
    WhichNode { known: String },
    #[error("there is no node {name} among {known}; give its address, or run `kubectl get nodes`")]
    NoSuchNode { name: String, known: String },
    #[error("{to} needs a port, as in {example}{}", if ports.is_empty() { String::new() } else { format!("; it has {}", ports.join(", ")) })]
    NoPort { to: String, example: String, ports: Vec<String> },
    #[error("{to} has no {proto} port; leave --proto out, or give another port")]
    OtherProtocol { to: String, proto: Proto },
    #[error("{client} and {to} have no IP family in common; give addresses of one family")]
    Family { client: String, to: String },
    #[error(
        "{0} is no service or pod that is known, and looking it up takes a DNS query. Add --call, or give its address"
    )]
    NeedsLookup(String),
    #[error(
        "{0} is no service or pod of the objects, and policies go by addresses; give the address that it stands for"
    )]
    NeedsAddress(String),
    #[error(
        "svc/{0} is an ExternalName service, and policies go by addresses; give the address of its externalName"
    )]
    Alias(ObjectName),
    #[error(
        "{0} is in none of the manifests; check the name and its namespace (-n), or add its file with --objects"
    )]
    NotInManifests(String),
    #[error(
        "{0} is no pod or node that is known, so no call can be made from it; leave --call out, or run viptrace there"
    )]
    CannotCallFrom(String),
    #[error(
        "UDP has no handshake, and viptrace sends no application data but a DNS query, so it cannot call {0}. Leave --call \
         out, or trace a real call with `viptrace {0}`"
    )]
    NotDns(Endpoint),
}
