//! The names of hosts, objects and interfaces.
//!
//! A label is replaced by one of the same shape, so that a DNS message keeps its length and still asks
//! for the service by its new name. The replacement is a permutation, so that even short names stay
//! apart.

use std::net::IpAddr;

use super::{
    Anonymizer,
    allowlist::{INTERFACE_PREFIXES, INTERFACES, LABELS},
    key::HashDomain,
};

/// A DNS label is no longer. What is longer is no name, and only has to stay distinct.
const MAX_LABEL: usize = 63;
const PASSES: u8 = 3;
/// With this many labels that could be parts of an address, a name is taken to spell one.
const ADDRESS_LABELS: usize = 3;

impl Anonymizer {
    /// A host's or an object's name.
    pub(super) fn name(&self, name: &str) -> String {
        if let Ok(address) = name.parse::<IpAddr>() {
            return self.address(address).to_string();
        }
        let labels: Vec<_> = name.split('.').map(str::as_bytes).collect();
        self.labels(&labels).join(".")
    }

    /// The labels of one name. Up to the length that DNS allows, each keeps its length.
    pub(super) fn labels(&self, labels: &[&[u8]]) -> Vec<String> {
        let is_part = |label: &[u8]| label.len() == 1 || label.iter().all(u8::is_ascii_digit);
        // Replaced one by one, the parts of an address in a reverse lookup would be a cipher that
        // counting breaks.
        let spells_address = labels.iter().filter(|label| is_part(label)).count() >= ADDRESS_LABELS;
        let whole = self.key.hash(HashDomain::Name, labels);
        let replace = |(at, label): (u64, &&[u8])| {
            let tweak = if spells_address && is_part(label) { whole ^ at } else { 0 };
            self.label(&label.to_ascii_lowercase(), tweak)
        };
        (0..).zip(labels).map(replace).collect()
    }

    fn label(&self, label: &[u8], tweak: u64) -> String {
        if let Some(kept) = str::from_utf8(label).ok().filter(|label| LABELS.has(label)) {
            return kept.to_owned();
        }
        // Going on from a word that is kept leaves it a permutation of the others.
        let mut replaced = self.shuffle(label, tweak);
        while LABELS.has(&replaced) {
            replaced = self.shuffle(replaced.as_bytes(), tweak);
        }
        replaced
    }

    /// Any word, as a whole and in its own case.
    pub(super) fn scramble(&self, word: &str) -> String {
        self.shuffle(word.as_bytes(), 0)
    }

    /// Turns each letter and digit within its kind, by a hash of all the others. Each turn can be
    /// undone, so the whole is a permutation.
    fn shuffle(&self, word: &[u8], tweak: u64) -> String {
        if word.len() > MAX_LABEL {
            return format!("x{:016x}", self.key.hash(HashDomain::Name, &[word]));
        }
        let tweak = tweak.to_be_bytes();
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_./:".contains(byte);
        let odd = if word.iter().all(is_plain) { &[] } else { word };
        let mut bytes: Vec<_> =
            word.iter().map(|byte| if is_plain(byte) { *byte } else { b'x' }).collect();
        for (pass, at) in (0..PASSES).flat_map(|pass| (0..word.len()).map(move |at| (pass, at))) {
            let (first, count) = match bytes[at] {
                b'a'..=b'z' => (b'a', 26),
                b'A'..=b'Z' => (b'A', 26),
                b'0'..=b'9' => (b'0', 10),
                _ => continue,
            };
            let others = [&[pass][..], &tweak, odd, &bytes[..at], &bytes[at + 1..]];
            let turn = self.key.hash(HashDomain::Name, &others) % count;
            bytes[at] = first + ((u64::from(bytes[at] - first) + turn) % count) as u8;
        }
        bytes.into_iter().map(char::from).collect()
    }

    /// A name such as `eth0` or `flannel.1` is kept, and of one such as `cali12ab34cd` the start.
    pub(super) fn interface(&self, name: &str) -> String {
        let mut words =
            name.split(|letter: char| letter.is_ascii_digit() || "-_.".contains(letter));
        let digits = name.bytes().filter(u8::is_ascii_digit).count();
        if digits <= 5 && words.all(|word| word.is_empty() || INTERFACES.has(word)) {
            return name.to_owned();
        }
        let split = |prefix| Some((prefix, name.strip_prefix(prefix)?));
        let (prefix, rest) = INTERFACE_PREFIXES.into_iter().find_map(split).unwrap_or(("", name));
        format!("{prefix}{}", self.scramble(rest))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use crate::anonymize::{keyed, seeded};

    #[test]
    fn a_dns_name_is_made_of_the_objects_new_names() {
        let it = keyed(1);
        let wanted = format!("{}.{}.svc.cluster.local", it.name("web"), it.name("shop"));
        assert_eq!(it.name("Web.SHOP.svc.cluster.local"), wanted);
        assert!(!wanted.contains("web") && !wanted.contains("shop"), "{wanted}");
    }

    #[test]
    fn the_shortest_names_stay_apart() {
        let letters = || 'a'..='z';
        let names = letters().flat_map(|a| letters().map(move |b| format!("{a}{b}")));
        let replaced: BTreeSet<_> = names.map(|name| keyed(1).name(&name)).collect();
        assert_eq!(replaced.len(), 26 * 26);
    }

    #[test]
    fn a_reverse_lookup_does_not_show_which_parts_are_equal() {
        let name = keyed(1).name(&format!("{}ip6.arpa", "0.".repeat(32)));
        assert!(name.split('.').collect::<BTreeSet<_>>().len() > 6, "{name}");
        assert!(name.ends_with(".ip6.arpa"));
    }

    #[test]
    fn interfaces_keep_only_what_is_generic() {
        let it = keyed(1);
        for name in ["lo", "eth0.100", "enp0s31f6", "flannel.1", "vxlan.calico", "kube-ipvs0"] {
            assert_eq!(it.interface(name), name);
        }
        for (name, kept, secret) in [
            ("cali12ab34cd56e", "cali", "12ab34"),
            ("enx001122334455", "enx", "001122"),
            ("wg-acme", "", "acme"),
            ("br10.20.30.40", "", "10.20.30"),
        ] {
            let replaced = it.interface(name);
            assert!(replaced.starts_with(kept) && !replaced.contains(secret), "{replaced}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_label_becomes_plain_text_of_its_length(
            label in prop::collection::vec(any::<u8>(), 6..=63),
        ) {
            let replaced = keyed(1).labels(&[&label]).concat();
            prop_assert_eq!(replaced.len(), label.len());
            prop_assert!(replaced.bytes().all(|byte| byte.is_ascii_graphic()));
            prop_assert_ne!(replaced.as_bytes(), &label[..]);
        }
    }
}
