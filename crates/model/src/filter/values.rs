//! The values of `--src`, `--dst` and `--port`.

use std::{fmt, net::IpAddr, str::FromStr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::cluster::{ResolvedTargets, Target};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Host {
    Net(IpNet),
    /// It has no port.
    Name(Target),
}

impl Host {
    /// `namespace` is that of `-n`.
    pub fn parse(text: &str, namespace: Option<&str>) -> Result<Vec<Self>, String> {
        let bare = text.trim().trim_matches(['[', ']']);
        if let Ok(address) = bare.parse::<IpAddr>() {
            return Ok(vec![Self::Net(address.to_canonical().into())]);
        }
        let targets = Target::parse_list(text, namespace).map_err(|error| error.to_string())?;
        let host = |target: Target| match target {
            _ if target.has_port() => {
                Err(format!("cannot use {text:?}: give its port with --port"))
            }
            Target::Address(address, _) => Ok(Self::Net(address.into())),
            Target::Network(net) => Ok(Self::Net(net)),
            name => Ok(Self::Name(name)),
        };
        targets.into_iter().map(host).collect()
    }

    pub fn name(&self) -> Option<&Target> {
        match self {
            Self::Net(_) => None,
            Self::Name(name) => Some(name),
        }
    }

    /// The addresses that these hosts have now.
    pub fn nets<'a>(
        hosts: &'a [Self],
        resolved_targets: &'a ResolvedTargets,
    ) -> impl Iterator<Item = IpNet> {
        hosts.iter().flat_map(move |host| {
            let (literal, named) = match host {
                Self::Net(net) => (Some(*net), &[][..]),
                Self::Name(name) => (None, resolved_targets.of(name)),
            };
            literal.into_iter().chain(named.iter().filter_map(|selector| selector.net))
        })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Net(net) if net.prefix_len() == net.max_prefix_len() => net.addr().fmt(f),
            Self::Net(net) => net.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(untagged)]
pub enum Ports {
    #[strum(transparent)]
    One(u16),
    /// The first and the last.
    #[strum(to_string = "{0}-{1}")]
    Range(u16, u16),
}

impl Ports {
    pub fn range(self) -> std::ops::RangeInclusive<u16> {
        match self {
            Self::One(port) => port..=port,
            Self::Range(first, last) => first..=last,
        }
    }

    /// The fewest blocks that make it up, each as its first port and the number of bits that all of it shares.
    pub fn prefixes(self) -> Vec<(u16, u32)> {
        let (mut next, end) =
            (u32::from(*self.range().start()), u32::from(*self.range().end()) + 1);
        let mut blocks = Vec::new();
        while next < end {
            let free_bits = next.trailing_zeros().min((end - next).ilog2());
            blocks.push((next as u16, u16::BITS - free_bits));
            next += 1 << free_bits;
        }
        blocks
    }
}

impl FromStr for Ports {
    type Err = String;

    /// A range is written as tcpdump, iptables or Rust has it.
    fn from_str(text: &str) -> Result<Self, String> {
        let port = |text: &str| text.trim().parse().ok().filter(|&port: &u16| port != 0);
        let ends = ["-", "–", ":", ".."].into_iter().find_map(|mark| text.split_once(mark));
        match ends.map_or([port(text); 2], |(first, last)| [port(first), port(last)]) {
            [Some(first), Some(last)] if first == last => Ok(Self::One(first)),
            [Some(first), Some(last)] if first < last => Ok(Self::Range(first, last)),
            [Some(first), Some(last)] => {
                Err(format!("the range runs backwards; write {last}-{first}"))
            }
            _ => Err("not a port from 1 to 65535, or a range such as 8000-8999".to_owned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_read_as_people_type_them() {
        for text in ["8000-8999", " 8000 - 8999", "8000:8999", "8000..8999", "8000–8999"] {
            assert_eq!(text.parse(), Ok(Ports::Range(8000, 8999)), "{text}");
        }
        assert_eq!("80-80".parse(), Ok(Ports::One(80)));
        for text in ["", "0", "65536", "-80", "80-", "90-80", "http"] {
            assert!(text.parse::<Ports>().is_err(), "{text}");
        }
    }

    #[test]
    fn the_prefixes_of_a_range_hold_its_ports_and_no_others() {
        for (first, last) in [(1, 65535), (80, 80), (1023, 1025), (30000, 32767), (65535, 65535)] {
            let blocks = Ports::Range(first, last).prefixes();
            let holds = |port: u16| {
                blocks.iter().any(|&(start, bits)| u32::from(start ^ port) >> (16 - bits) == 0)
            };
            assert!((0..=u16::MAX).filter(|&port| holds(port)).eq(first..=last), "{blocks:?}");
        }
    }

    #[test]
    fn a_host_is_a_network_or_a_name() {
        for (text, shown) in [
            ("192.0.2.7/24", "192.0.2.0/24"),
            (" 192.0.2.7", "192.0.2.7"),
            ("[2001:db8::1]", "2001:db8::1"),
            ("deploy/web", "deploy/shop/web"),
        ] {
            assert_eq!(Host::parse(text, Some("shop")).unwrap()[0].to_string(), shown);
        }
        for text in ["192.0.2.300", "192.0.2.7:80", "svc/web:80"] {
            assert!(Host::parse(text, None).is_err(), "{text}");
        }
    }
}
