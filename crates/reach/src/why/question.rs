//! FROM and TO, as people type or paste them.

use std::{fmt, net::IpAddr};

use tracer_model::{
    cluster::{Target, Unresolved},
    net::Proto,
};

use super::error::QuestionError;

/// The ports that a URL's scheme implies.
const SCHEMES: [(&str, u16); 10] = [
    ("http", 80),
    ("ws", 80),
    ("https", 443),
    ("wss", 443),
    ("postgres", 5432),
    ("postgresql", 5432),
    ("mysql", 3306),
    ("redis", 6379),
    ("amqp", 5672),
    ("mongodb", 27017),
];

#[derive(Clone, Debug, PartialEq)]
pub enum End {
    /// With no name, it is the only node that is known.
    Node(Option<String>, Option<u16>),
    Target(Target),
    /// A name that only DNS can resolve.
    Host,
}

/// TO, where an application would look it up.
#[derive(Clone, Debug, PartialEq)]
pub struct HostName {
    pub name: String,
    pub port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Question {
    pub from: End,
    pub to: End,
    /// A bare word or a dotted name in FROM may also be a node's name.
    pub(super) from_word: String,
    pub host: Option<HostName>,
    /// It applies where TO has no port of its own.
    pub(super) scheme_port: Option<u16>,
    pub proto: Option<Proto>,
}

impl Question {
    /// `namespace` is that of `-n`.
    pub fn parse(
        from: &str,
        to: &str,
        namespace: Option<&str>,
        proto: Option<Proto>,
    ) -> Result<Self, QuestionError> {
        let [from_word, to] =
            [from, to].map(|it| it.trim().trim_matches(['"', '\'', '`']).to_ascii_lowercase());
        let scheme = to.split_once("://").map(|(scheme, _)| scheme);
        let scheme_port =
            SCHEMES.iter().find(|(name, _)| Some(*name) == scheme).map(|(_, port)| *port);
        // As `ss` and netcat's relatives write it, and as Kubernetes prints a service's port.
        let suffix = to.rsplit_once('/').filter(|(rest, last)| {
            rest.contains(':') && scheme.is_none() && ["tcp", "udp"].contains(last)
        });
        let (to, written) = suffix.map_or((&*to, scheme), |(rest, last)| (rest, Some(last)));
        let proto = proto
            .or(written.filter(|it| ["tcp", "udp"].contains(it)).and_then(|it| it.parse().ok()));
        if let Some(other) =
            proto.filter(|it| ![Proto::TCP, Proto::UDP].contains(it) && !it.is_icmp())
        {
            return Err(QuestionError::Protocol(other));
        }
        let from = match end(&from_word, namespace) {
            Err(_) if host_name(&from_word).is_some() => End::Node(Some(from_word.clone()), None),
            from => from?,
        };
        let (to, host) = match (end(to, namespace), host_name(to)) {
            (Ok(address @ End::Target(Target::Address(..))), _) => (address, None),
            (Err(_), Some(host)) => (End::Host, Some(host)),
            (to, host) => (to?, host),
        };
        let host = host.map(|it| HostName { port: it.port.or(scheme_port), ..it });
        Ok(Self { from, to, from_word, host, scheme_port, proto })
    }

    /// What the API server is to be asked about.
    pub fn targets(&self) -> Vec<Target> {
        let ends = [&self.from, &self.to].into_iter();
        ends.filter_map(
            |end| if let End::Target(target) = end { Some(target.clone()) } else { None },
        )
        .collect()
    }

    /// TO's port, if TO is a node by its name.
    pub fn node_port(&self) -> Option<u16> {
        if let End::Node(_, port) = self.to { port } else { None }
    }

    /// The same question, with the address that its host name stands for.
    pub fn resolved_to(&self, address: IpAddr) -> Self {
        let port = self.host.as_ref().and_then(|it| it.port);
        Self { to: End::Target(Target::Address(address, port)), ..self.clone() }
    }

    /// Why TO was not found. A host name that is like no object's is most likely outside the cluster.
    pub fn unresolved(&self, error: Unresolved) -> QuestionError {
        match (&error, &self.host) {
            (Unresolved::Unknown { nearest, .. }, Some(host)) if nearest.is_empty() => {
                QuestionError::NeedsLookup(host.name.clone())
            }
            _ => error.into(),
        }
    }

    pub fn to_text(&self) -> String {
        match (&self.to, &self.host) {
            (End::Target(Target::Address(..)), _) | (_, None) => self.to.to_string(),
            (_, Some(HostName { name, port: Some(port) })) => format!("{name}:{port}"),
            (_, Some(HostName { name, port: None })) => name.clone(),
        }
    }
}

/// It displays as it can be typed, and holds no character that a shell reads as syntax but an IPv6 address's brackets.
impl fmt::Display for Question {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.from, self.to_text())?;
        self.proto.iter().try_for_each(|proto| write!(out, " --proto {proto}"))
    }
}

impl fmt::Display for End {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(name, port) => {
                out.write_str("node")?;
                name.iter().try_for_each(|name| write!(out, "/{name}"))?;
                port.iter().try_for_each(|port| write!(out, ":{port}"))
            }
            Self::Target(target) => target.fmt(out),
            Self::Host => Ok(()),
        }
    }
}

fn end(text: &str, namespace: Option<&str>) -> Result<End, QuestionError> {
    if let Some(node) = node(text) {
        return Ok(node);
    }
    match &Target::parse_list(text, namespace)?[..] {
        [Target::Network(net)] if net.prefix_len() == net.max_prefix_len() => {
            Ok(End::Target(Target::Address(net.addr(), None)))
        }
        [Target::Network(net)] => Err(QuestionError::Network(net.to_string())),
        [one] => Ok(End::Target(one.clone())),
        _ => Err(QuestionError::Several(text.to_owned())),
    }
}

/// `node`, or `node/NAME` as kubectl prints it.
fn node(text: &str) -> Option<End> {
    let (path, port) = with_port(text)?;
    match path.split_once('/') {
        None if path == "node" => Some(End::Node(None, port)),
        Some(("node" | "nodes", name)) if is_dns_name(name) => {
            Some(End::Node(Some(name.to_owned()), port))
        }
        _ => None,
    }
}

/// A URL's host, or a word with a dot in it. A bare word is taken for a service or a pod.
fn host_name(text: &str) -> Option<HostName> {
    let authority = match text.split_once("://") {
        Some((_, rest)) => rest.split(['/', '?', '#']).next()?.rsplit('@').next()?,
        None => Some(text).filter(|it| it.contains('.'))?,
    };
    let (name, port) = with_port(authority)?;
    // A mistyped address must not pass for a name. No top-level domain begins with a digit.
    let last = name.trim_end_matches('.').rsplit('.').next()?;
    let is_name = is_dns_name(name.strip_suffix('.').unwrap_or(name))
        && !last.starts_with(|it: char| it.is_ascii_digit());
    is_name.then(|| HostName { name: name.to_owned(), port })
}

/// `None` if what follows a colon is no port.
fn with_port(text: &str) -> Option<(&str, Option<u16>)> {
    match text.split_once(':') {
        Some((name, port)) => Some((name, Some(port.parse().ok().filter(|it| *it != 0)?))),
        None => Some((text, None)),
    }
}

fn is_dns_name(text: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
    };
    text.len() <= 253 && text.split('.').all(is_label)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(from: &str, to: &str) -> Result<String, String> {
        Question::parse(from, to, Some("shop"), None)
            .map(|it| it.to_string())
            .map_err(|it| it.to_string())
    }

    #[test]
    fn both_ends_are_read_as_people_type_them() {
        for (from, to, meaning) in [
            (" Pod/Cart ", "'svc/web:80'", "pod/shop/cart svc/shop/web:80"),
            ("deployment/cart", "10.96.0.10:53/UDP", "deploy/shop/cart 10.96.0.10:53 --proto udp"),
            ("node", "udp://[fd00::a]:53", "node [fd00::a]:53 --proto udp"),
            ("node/worker-3", "nodes/worker-4:30080", "node/worker-3 node/worker-4:30080"),
            (
                "ip-10-0-0-1.eu.compute.internal",
                "db",
                "node/ip-10-0-0-1.eu.compute.internal shop/db",
            ),
            (
                "10.244.1.2/32",
                "https://me:pw@API.example.co.uk/v1?a=b,c",
                "10.244.1.2 api.example.co.uk:443",
            ),
            ("cart", "http://web/", "shop/cart web:80"),
            (
                "cart",
                "web.shop.svc.cluster.local.:8080",
                "shop/cart web.shop.svc.cluster.local.:8080",
            ),
        ] {
            assert_eq!(parsed(from, to).as_deref(), Ok(meaning), "{from} {to}");
        }
    }

    #[test]
    fn what_is_ambiguous_or_mistyped_is_refused_with_its_cause() {
        for (from, to, cause) in [
            ("cart", "10.96.0.300:80", "not a number from 0 to 255"),
            ("cart", "10.96.0:80", "four numbers"),
            ("cart", "example.com:99999", "from 1 to 65535"),
            ("10.244.1.0/24", "web", "is a network"),
            ("cart,db", "web", "more than one end"),
            ("", "web", "names nothing"),
        ] {
            let error = parsed(from, to);
            assert!(error.as_ref().is_err_and(|it| it.contains(cause)), "{from} {to}: {error:?}");
        }
    }
}
