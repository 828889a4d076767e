//! Values and comments, as they stand in text.

use std::net::{IpAddr, SocketAddrV4};

use ipnet::IpNet;
use tracer_model::net::Mac;

use super::{
    Anonymizer,
    allowlist::{COMMENTS, SYNTAX},
    key::HashDomain,
};

/// What stands between the values of a list, a range or a set.
const BETWEEN: &str = "-,[]{}()@!=<>&|^*";

impl Anonymizer {
    /// In place of free text. Texts that differed still do.
    pub(super) fn removed(&self, text: &str) -> String {
        format!("removed-{:06x}", self.key.hash(HashDomain::Text, &[text.as_bytes()]) >> 40)
    }

    /// A word of a rule that holds addresses, numbers or syntax. `is_mark` says that a long number is
    /// a mark or its mask; otherwise it could be an address.
    pub(super) fn values(&self, word: &str, is_mark: bool) -> String {
        let is_between = |letter| BETWEEN.contains(letter);
        let piece = |piece: &str| {
            let value = piece.trim_end_matches(is_between);
            let replaced = match value.parse::<IpNet>() {
                Ok(net) => self.network(net).to_string(),
                Err(_) => {
                    let parts: Vec<_> =
                        value.split('/').map(|it| self.value(it, is_mark)).collect();
                    parts.join("/")
                }
            };
            replaced + &piece[value.len()..]
        };
        word.split_inclusive(is_between).map(piece).collect()
    }

    fn value(&self, value: &str, is_mark: bool) -> String {
        if let Ok(address) = value.parse::<IpAddr>() {
            self.address(address).to_string()
        } else if let Ok(socket) = value.parse::<SocketAddrV4>() {
            self.socket(socket.into()).to_string()
        } else if let Some(mac) = parse_mac(value) {
            self.mac(mac).to_string()
        } else if value == "." || SYNTAX.has(value) || is_number(value, is_mark) {
            value.to_owned()
        } else {
            self.scramble(value)
        }
    }

    /// `namespace/name`, with or without `:port`.
    pub(super) fn object(&self, text: &str) -> String {
        let (path, port) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let names: Vec<_> = path.split('/').map(|name| self.name(name)).collect();
        names.join("/") + &port.map_or(String::new(), |port| format!(":{}", self.port(port)))
    }

    /// A port's number or name.
    pub(super) fn port(&self, port: &str) -> String {
        if port.parse::<u16>().is_ok() { port.to_owned() } else { self.name(port) }
    }

    /// A comment of kube-proxy's is rewritten, and any other is removed.
    pub(super) fn comment(&self, comment: &str) -> String {
        let is_object = |word: &str| {
            let is_name = |letter: char| letter.is_ascii_alphanumeric() || "-/:".contains(letter);
            word.matches('/').count() == 1 && word.chars().all(is_name)
        };
        let word = |word: &str| {
            let mut parts = word.trim_end_matches([';', ':']).split('-');
            if word == "->" || parts.all(|part| COMMENTS.has(part)) {
                Some(word.to_owned())
            } else if let Ok(socket) = word.parse() {
                Some(self.socket(socket).to_string())
            } else {
                is_object(word).then(|| self.object(word))
            }
        };
        let words: Option<Vec<_>> = comment.split(' ').map(word).collect();
        words.map_or_else(|| self.removed(comment), |words| words.join(" "))
    }
}

fn parse_mac(text: &str) -> Option<Mac> {
    let byte = |pair: &str| u8::from_str_radix(pair, 16).ok();
    Mac::from_slice(&text.split(':').map(byte).collect::<Option<Vec<_>>>()?)
}

/// A count, a port or two, a probability or a mark.
fn is_number(text: &str, is_mark: bool) -> bool {
    let is_digits =
        |text: &str, most| text.len() <= most && text.bytes().all(|b| b.is_ascii_digit());
    if let Some(hex) = text.strip_prefix("0x") {
        return u32::from_str_radix(hex, 16).is_ok_and(|number| is_mark || number <= 0xffff);
    }
    text.splitn(2, ':').all(|part| is_digits(part, 5))
        || text.strip_prefix("0.").is_some_and(|fraction| is_digits(fraction, 11))
}

#[cfg(test)]
mod tests {
    use crate::anonymize::keyed;

    #[test]
    fn kube_proxys_comments_are_rewritten_and_others_removed() {
        let it = keyed(1);
        let service = format!("{}/{}:{}", it.name("shop"), it.name("queue"), it.name("amqp"));
        let backend = it.socket("[fd00::5]:80".parse().unwrap());
        for (comment, wanted) in [
            ("shop/queue:amqp has no endpoints", format!("{service} has no endpoints")),
            ("shop/queue:amqp -> [fd00::5]:80", format!("{service} -> {backend}")),
            ("kubernetes service portals", "kubernetes service portals".to_owned()),
            ("ask Alice about shop/queue", it.removed("ask Alice about shop/queue")),
        ] {
            assert_eq!(it.comment(comment), wanted);
        }
        assert_ne!(it.comment("one remark"), it.comment("another remark"));
    }
}
