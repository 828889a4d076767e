//! Targets that are addresses or networks.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::{Target, TargetProblem};

/// Whether the user meant an address, valid or not. A slip must not pass for a DNS name.
pub(super) fn is_meant(word: &str) -> bool {
    let (first, rest) = word.split_once('/').unwrap_or((word, ""));
    if first.starts_with(['[', ':']) || first.matches(':').count() > 1 {
        return true;
    }
    let host = first.split(':').next().unwrap_or(first);
    match host.split('.').filter(|label| !label.is_empty()).collect::<Vec<_>>().as_slice() {
        [] => false,
        // A namespace may be all digits.
        [only] => is_number(only) && (rest.is_empty() || is_number(rest)),
        labels => {
            let numbers = labels.iter().filter(|label| is_number(label)).count();
            numbers >= 2 && 2 * numbers >= labels.len()
        }
    }
}

pub(super) fn parse(word: &str) -> Result<Target, TargetProblem> {
    if word.contains('%') {
        return Err(TargetProblem::Zone);
    }
    if is_number(word.strip_prefix(':').unwrap_or(word)) {
        return Err(TargetProblem::PortAlone);
    }
    let Some((host, prefix)) = word.split_once('/') else {
        let (address, port) = host_and_port(word)?;
        return Ok(Target::Address(address.to_canonical(), port));
    };
    let (address, port) = host_and_port(host)?;
    if port.is_some() || prefix.contains(':') {
        return Err(TargetProblem::NetworkPort);
    }
    let bad_prefix = TargetProblem::Prefix(if address.is_ipv4() { 32 } else { 128 });
    let length: u8 = prefix.parse().ok().filter(|_| is_number(prefix)).ok_or(bad_prefix.clone())?;
    let net = match (address, address.to_canonical()) {
        (IpAddr::V6(_), mapped @ IpAddr::V4(_)) if length >= 96 => IpNet::new(mapped, length - 96),
        _ => IpNet::new(address, length),
    };
    net.map(|net| Target::Network(net.trunc())).map_err(|_| bad_prefix)
}

fn host_and_port(text: &str) -> Result<(IpAddr, Option<u16>), TargetProblem> {
    if let Some(rest) = text.strip_prefix('[') {
        let (host, rest) = rest.split_once(']').ok_or(TargetProblem::Ipv6)?;
        let number = match rest {
            "" => None,
            _ => Some(port(rest.strip_prefix(':').ok_or(TargetProblem::Ipv6)?)?),
        };
        return Ok((ipv6(host)?, number));
    }
    match text.split_once(':') {
        None => Ok((ipv4(text)?, None)),
        Some((host, rest)) if rest.contains(':') && !host.contains('.') => Ok((ipv6(text)?, None)),
        Some(("", _)) => Err(TargetProblem::PortAlone),
        Some((host, rest)) => Ok((ipv4(host)?, Some(port(rest)?))),
    }
}

fn ipv4(text: &str) -> Result<IpAddr, TargetProblem> {
    text.parse::<Ipv4Addr>().map(IpAddr::V4).map_err(|_| {
        let is_octet = |part: &&str| part.parse::<u8>().is_ok_and(|it| it.to_string() == *part);
        match text.split('.').find(|part| !is_octet(part)) {
            Some(part) => TargetProblem::Octet(part.to_owned()),
            None => TargetProblem::OctetCount(text.split('.').count()),
        }
    })
}

fn ipv6(text: &str) -> Result<IpAddr, TargetProblem> {
    text.parse::<Ipv6Addr>().map(IpAddr::V6).map_err(|_| TargetProblem::Ipv6)
}

pub(super) fn port(text: &str) -> Result<u16, TargetProblem> {
    let number = text.parse().ok().filter(|port| *port != 0 && is_number(text));
    number.ok_or_else(|| TargetProblem::Port(text.to_owned()))
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}
