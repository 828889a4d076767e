//! The words of a command line that tcpdump's habits put there: an expression among the targets, and a `-n` that
//! takes no value.

use tracer_model::cluster::Target;

/// What a bare `-n` is given for a value. No namespace is called that.
pub(super) const NO_VALUE: &str = "-";
/// What an expression can begin with.
const OPENERS: &str = "arp dst esp ether greater host icmp icmp6 igmp ip ip6 len less net not port portrange proto \
                       sctp src tcp udp vlan";
/// Those that are an expression on their own.
#[cfg(live)]
const PROTOCOLS: [&str; 7] = ["tcp", "udp", "sctp", "icmp", "icmp6", "ip", "ip6"];

#[derive(Debug, Default, PartialEq)]
pub(super) struct TcpdumpWords {
    pub targets: Vec<String>,
    pub expression: Option<String>,
    pub namespace: Option<String>,
    /// From `-ni NAME`.
    pub interface: Option<String>,
}

impl TcpdumpWords {
    /// `is_joined` says that no space came between `-n` and its value, as in tcpdump's `-nn`.
    pub(super) fn sort(typed: &[String], after_n: Option<&str>, is_joined: bool) -> Self {
        let mut sorted = Self::default();
        let mut typed = typed.to_vec();
        if let Some(value) = after_n.filter(|value| *value != NO_VALUE) {
            let rest = if is_joined { value.trim_start_matches('n') } else { value };
            let is_address = value.contains(['.', ':'])
                && matches!(
                    Target::parse_list(value, None).as_deref(),
                    Ok([Target::Address(..) | Target::Network(_), ..])
                );
            if is_joined && rest == "i" && matches!(typed.first(), Some(it) if !it.contains('/')) {
                sorted.interface = Some(typed.remove(0));
            } else if is_address
                || (opens_expression(&[&[value.to_owned()], &typed[..]].concat())
                    && !starts_with_name(&typed))
            {
                typed.insert(0, value.to_owned());
            } else if !is_joined || !rest.is_empty() || starts_with_name(&typed) {
                sorted.namespace = Some(value.to_owned());
            }
        }
        if let Some(start) = (0..typed.len()).find(|&at| opens_expression(&typed[at..])) {
            sorted.expression = Some(typed.split_off(start).join(" "));
            typed.pop_if(|word| word == "and" || word == "&&");
        }
        Self { targets: typed, ..sorted }
    }
}

/// Whether a word that would be a path or standard input is an operator in the expression that has begun before it.
pub(super) fn is_operator(word: &str, before: &[String]) -> bool {
    matches!(word, "-" | "/") && (0..before.len()).any(|at| opens_expression(&before[at..]))
}

/// One plain word is a name.
fn opens_expression(words: &[String]) -> bool {
    let Some(first) = words.first().map(|word| word.trim()) else { return false };
    let head = first.split([' ', '[']).next().unwrap_or(first);
    first.starts_with(['(', '!'])
        || (OPENERS.split(' ').any(|it| it == head) && (words.len() > 1 || head != first))
}

/// Whether the first word is a name such as `web` or `svc/web`, before which a keyword is a namespace after all.
fn starts_with_name(words: &[String]) -> bool {
    let Some(word) =
        words.first().filter(|word| !OPENERS.split(' ').chain(["and", "or"]).any(|it| it == *word))
    else {
        return false;
    };
    matches!(Target::parse_list(word, None).as_deref(), Ok([target, ..]) if target.is_name())
}

/// The protocol that a lone target would be to tcpdump.
#[cfg(live)]
pub(super) fn as_protocol(targets: &[Target]) -> Option<&str> {
    match targets {
        [Target::Either(query)] if query.namespace.is_none() && query.port.is_none() => {
            PROTOCOLS.into_iter().find(|it| *it == query.name)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expression_is_told_from_targets() {
        for (typed, after_n, targets, expression, namespace) in [
            (
                "tcp|port|80|and|not|host|10.0.0.5",
                None,
                "",
                Some("tcp port 80 and not host 10.0.0.5"),
                None,
            ),
            ("tcp port 80", Some(NO_VALUE), "", Some("tcp port 80"), None),
            ("tcp[13]&2!=0", None, "", Some("tcp[13]&2!=0"), None),
            ("80", Some("port"), "", Some("port 80"), None),
            ("svc/web|and|port|80", Some("shop"), "svc/web", Some("port 80"), Some("shop")),
            ("svc/web", Some("net"), "svc/web", None, Some("net")),
            ("web|host", None, "web|host", None, None),
            ("udp", None, "udp", None, None),
        ] {
            let words = TcpdumpWords::sort(
                &typed.split('|').map(str::to_owned).collect::<Vec<_>>(),
                after_n,
                false,
            );
            assert_eq!(
                (
                    &*words.targets.join("|"),
                    words.expression.as_deref(),
                    words.namespace.as_deref()
                ),
                (targets, expression, namespace),
                "{typed}"
            );
        }
    }

    #[test]
    fn a_namespace_may_look_like_tcpdumps_flags() {
        let sort = |word: &str, value, is_joined| {
            TcpdumpWords::sort(&[word.to_owned()], Some(value), is_joined)
        };
        for value in ["n", "nn", "i", "ni"] {
            assert_eq!(sort("web", value, false).namespace.as_deref(), Some(value));
            assert_eq!(sort("svc/web", value, true).namespace.as_deref(), Some(value));
        }
        assert_eq!(sort("port 80", "n", true).namespace, None);
        assert_eq!(sort("eth0", "ni", true).interface.as_deref(), Some("eth0"));
    }
}
