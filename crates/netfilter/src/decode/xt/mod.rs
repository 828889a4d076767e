//! iptables matches and targets, which both backends store as the same C structures.
//!
//! Each function names its structure, from `linux/netfilter/xt_*.h`, and gives both the text that
//! iptables-save prints and the meaning.

mod conntrack;
mod extension;
mod headers;
mod matches;
mod targets;

use std::collections::HashMap;

pub(crate) use extension::Blob;
pub(crate) use headers::interface_test;
pub(crate) use matches::{LIMIT_SCALE, limit_text};
pub(crate) use targets::{nflog_text, target};

use super::names::IndexNames;
use super::raw::Raw;
use crate::model::Statement;

/// Decodes extensions, and shares the matches that recur in thousands of rules.
pub struct Extensions<'a> {
    pub(crate) names: &'a mut dyn IndexNames,
    seen: HashMap<Vec<u8>, Statement>,
}

impl<'a> Extensions<'a> {
    pub fn new(names: &'a mut dyn IndexNames) -> Self {
        Self { names, seen: HashMap::new() }
    }

    pub(crate) fn matcher(&mut self, blob: Blob<'_>) -> Statement {
        if blob.name == "comment" {
            return Statement::Comment(Raw(blob.data).text(0, blob.data.len()).into());
        }
        let key = [blob.name.as_bytes(), &[0, blob.revision, blob.ipv6.into()], blob.data].concat();
        self.seen.entry(key).or_insert_with(|| matches::decode(blob, self.names)).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Nameless;

    impl IndexNames for Nameless {
        fn ipset(&mut self, _: u16) -> Option<String> {
            None
        }

        fn interface(&mut self, _: u32) -> Option<String> {
            None
        }
    }

    /// A later kernel may change a structure, and that must not end the trace.
    #[test]
    fn any_bytes_decode_to_something_with_the_right_name() {
        let matches = "tcp udp sctp multiport icmp iprange length physdev state mark addrtype set \
                       statistic limit recent rpfilter ipvs hl rt pkttype nfacct unheard-of";
        let targets = "REJECT MARK CONNMARK LOG NFLOG NFQUEUE TCPMSS TPROXY UNHEARD-OF";
        let mut names = Nameless;
        let mut extensions = Extensions::new(&mut names);
        for (fill, len) in [(0, 0), (1, 3), (0, 300), (0x55, 300), (0xff, 41), (0xff, 300)] {
            for (revision, ipv6) in [(0, false), (1, true), (2, false), (3, true)] {
                let data = vec![fill; len];
                let blob = |name| Blob { name, revision, data: &data, ipv6 };
                for (flag, name) in matches
                    .split(' ')
                    .map(|n| ("-m", n))
                    .chain(targets.split(' ').map(|n| ("-j", n)))
                {
                    let statement = if flag == "-m" {
                        extensions.matcher(blob(name))
                    } else {
                        target(blob(name))
                    };
                    let Statement::Preformatted(preformatted) = statement else {
                        panic!("{name} is {statement:?}")
                    };
                    assert!(
                        preformatted.text.starts_with(&format!("{flag} {name}")),
                        "{}",
                        preformatted.text
                    );
                }
            }
        }
    }
}
