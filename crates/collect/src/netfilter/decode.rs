//! Decodes the events of the kprobes on nftables, conntrack and NAT.

use std::net::IpAddr;

use tracer_common::{NatRange, NatSection, RuleSection, VerdictSection};
use tracer_model::{
    bounded_map::BoundedMap,
    record::{NatChoice, NatSide},
    rule::Family,
};
use tracer_netfilter::{Handle, TracedVerdict};

use crate::event::{RawEvent, text, tuple};

/// The jumps of this many skbs that have had no verdict yet are kept.
const MAX_CHAINS: usize = 256;
/// At least this many of each chain's last jumps are kept.
const KEPT_JUMPS: usize = 256;
const NF_NAT_MANIP_SRC: u64 = 0;

/// A verdict event has room for only a packet's first jumps, and each later jump comes as an event of its own. This
/// keeps those until the verdict, for each skb, with the base chain that they were made in.
#[derive(Default)]
pub(super) struct JumpOverflow(BoundedMap<u64, (u64, Vec<u64>), MAX_CHAINS>);

impl JumpOverflow {
    pub(super) fn note(&mut self, skb: u64, rule: RuleSection) {
        let (chain, jumps) = self.0.get_or_insert_mut(skb, Default::default);
        if *chain != rule.chain {
            jumps.clear();
        }
        if jumps.len() >= 2 * KEPT_JUMPS {
            jumps.drain(..KEPT_JUMPS);
        }
        *chain = rule.chain;
        jumps.push(rule.handle);
    }

    pub(super) fn verdict(&mut self, skb: u64, verdict: &VerdictSection) -> Option<TracedVerdict> {
        let taken = verdict.jumps.taken as usize;
        let mut jumps: Vec<_> = verdict.jumps.first.into_iter().take(taken).collect();
        if let Some((chain, later)) = self.0.remove(&skb)
            && chain == verdict.rule.chain
        {
            // Any before these are of earlier packets at the same skb address, whose verdict was not reported.
            jumps.extend(&later[later.len().saturating_sub(taken - jumps.len())..]);
        }
        Some(TracedVerdict {
            family: Family::from_nfproto(verdict.family as u8)?,
            table: text(&verdict.table),
            base_chain: text(&verdict.base_chain),
            jumps: jumps.into_iter().map(Handle).collect(),
            rule: (verdict.rule.handle != 0).then_some(Handle(verdict.rule.handle)),
        })
    }
}

/// The reason that conntrack passes to `nf_l4proto_log_invalid` and the like, as a printf format. Each value becomes an
/// ellipsis. `None` for `%pV`, with which one of those functions passes its own message to another.
pub(super) fn ct_invalid(format: &str, argument: &str) -> Option<String> {
    let words = format.split_whitespace().map(|word| match word.find('%') {
        Some(at) => {
            format!("{}…{}", &word[..at], word[at + 1..].trim_start_matches(char::is_alphanumeric))
        }
        None => word.to_owned(),
    });
    match format {
        "%pV" => None,
        "%s" => Some(argument.trim().to_owned()),
        _ => Some(words.collect::<Vec<_>>().join(" ")),
    }
}

/// The range that `nf_nat_setup_info` was given. `None` for a null binding, which only reserves the tuple that the flow
/// already has.
pub(super) fn nat_choice(event: &RawEvent) -> Option<NatChoice> {
    let NatSection { side, range } = event.section()?;
    let original = tuple(event.entry[0]);
    let (side, own) = match side {
        NF_NAT_MANIP_SRC => (NatSide::Source, original.src),
        _ => (NatSide::Destination, original.dst),
    };
    let address = match own {
        _ if range.flags & NatRange::MAP_IPS == 0 => own,
        IpAddr::V4(_) => IpAddr::from(*range.addresses[0].first_chunk::<4>()?),
        IpAddr::V6(_) => IpAddr::from(range.addresses[0]),
    };
    let has_ports = range.flags & NatRange::PROTO_SPECIFIED != 0;
    if address == own && !has_ports {
        return None;
    }
    let ports = if has_ports { Some(range.ports.map(u16::from_be).into()) } else { None };
    Some(NatChoice { time: event.time, original, side, address, ports })
}

#[cfg(test)]
mod tests {
    use super::ct_invalid;

    #[test]
    fn conntracks_reasons_lose_their_format_codes() {
        let window = ct_invalid("SEQ is over upper bound %u (over the window)", "");
        assert_eq!(window.as_deref(), Some("SEQ is over upper bound … (over the window)"));
        assert_eq!(
            ct_invalid("packet (index %d) in dir %d", "").as_deref(),
            Some("packet (index …) in dir …")
        );
        assert_eq!(ct_invalid("%s", "bad checksum ").as_deref(), Some("bad checksum"));
        assert_eq!(ct_invalid("%pV", ""), None);
    }
}
