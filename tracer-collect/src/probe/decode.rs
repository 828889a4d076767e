//! Turns the probes' events into records.

use std::{
    collections::{BTreeMap, HashMap},
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    sync::Arc,
};

use bytes::Bytes;
use tracer_common::{Event, Source, TEXT_AT, TEXT_BYTES};
use tracer_model::{
    net::{IfIndex, Mac, Proto, Tuple},
    record::{
        BufferId, Context, Dropped, Entry, EntryState, Macs, NatChoice, NatSide, Observation,
        Point, Tracking,
    },
};
use zerocopy::{FromBytes, TryFromBytes};

use super::{symbols::Symbols, table};
use crate::clock::Clock;

// From the kernel's user API.
const IP_CT_IS_REPLY: u8 = 3;
const IPS_CONFIRMED: u32 = 1 << 3;
const NF_NAT_RANGE_MAP_IPS: u32 = 1;
const NF_NAT_RANGE_PROTO_SPECIFIED: u32 = 2;

/// The jumps of this many unfinished chains are kept.
const MAX_CHAINS: usize = 256;

#[expect(clippy::large_enum_variant, reason = "nearly every event is an observation")]
pub enum Decoded {
    Observation(Observation),
    /// An observation whose point is yet to be looked up in the ruleset.
    Rule(Box<(Observation, RuleHit)>),
    NatChoice(NatChoice),
}

/// An nftables rule, by the kernel's numbers.
pub struct RuleHit {
    pub family: u8,
    pub table: String,
    pub base_chain: String,
    pub jumps: Vec<u64>,
    /// None for the policy.
    pub handle: Option<u64>,
}

pub struct Decoder {
    reasons: HashMap<u32, String>,
    /// Read at the first drop, since reading takes longer than the rest of start-up.
    symbols: Option<Symbols>,
    snaplen: usize,
    /// By buffer: the base chain that it is in, and the jumps that it has taken there.
    jumps: HashMap<u64, (u64, Vec<u64>)>,
    /// Keys the hash that keeps kernel addresses out of the records.
    secret: RandomState,
    counts: [u64; Source::COUNT],
    table_full: u64,
}

impl Decoder {
    pub(super) fn new(reasons: HashMap<u32, String>, snaplen: u16) -> Self {
        let (jumps, secret, counts) = Default::default();
        Self {
            reasons,
            symbols: None,
            snaplen: snaplen.into(),
            jumps,
            secret,
            counts,
            table_full: 0,
        }
    }

    pub fn delivered(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// How many events each probe has given.
    pub fn counts(&self) -> BTreeMap<String, u64> {
        let mut counts = BTreeMap::from([(table::TABLE_FULL.to_owned(), self.table_full)]);
        for (index, count) in self.counts.iter().enumerate() {
            if let Ok(source) = Source::try_read_from_bytes(&[index as u8]) {
                *counts.entry(table::probe_of(source).to_owned()).or_default() += count;
            }
        }
        counts.retain(|_, count| *count > 0);
        counts
    }

    pub fn decode(&mut self, mut raw: Bytes, clock: &Clock) -> Option<Decoded> {
        let (event, data) = Event::read_from_prefix(&raw).ok()?;
        let source = Source::try_read_from_bytes(&[event.source]).ok()?;
        self.counts[source as usize] += 1;
        let mut hit = None;
        let point = match source {
            Source::Ingress => Point::Ingress,
            Source::Egress => Point::Egress,
            Source::Drop => Point::Drop(Arc::new(self.dropped(&event))),
            Source::Jump => {
                self.jump(&event);
                return None;
            }
            Source::Verdict => {
                hit = Some(self.verdict(&event, data));
                Point::Ingress
            }
            Source::NatSetup => return nat_choice(&event, data, clock).map(Decoded::NatChoice),
            Source::InvalidPacket | Source::InvalidState => {
                Point::Objection(objection(&text(data, 0), &text(data, 1))?.into())
            }
            Source::Clash => Point::Clash,
            Source::Flood => Point::Flood,
            Source::Ipvs4 | Source::Ipvs6 => Point::Ipvs,
        };
        bytes::Buf::advance(&mut raw, size_of::<Event>());
        raw.truncate(event.captured.into());
        let mut observation = Observation::new(context(&event, point, clock, &self.secret), raw)?;
        // A probe cannot afford to find where the headers end, and takes a little more.
        if !observation.headers.is_dns() {
            observation.bytes.truncate(self.snaplen.max(observation.headers.end.into()));
        }
        Some(match hit {
            Some(hit) => Decoded::Rule(Box::new((observation, hit))),
            None => Decoded::Observation(observation),
        })
    }

    fn dropped(&mut self, event: &Event) -> Dropped {
        let reason = self.reasons.get(&event.code).filter(|name| *name != "NOT_SPECIFIED");
        let function = self.symbols.get_or_insert_with(Symbols::read).name(event.detail);
        let table_full = event.flags & Event::TABLE_FULL != 0;
        self.table_full += u64::from(table_full);
        Dropped {
            reason: reason.cloned(),
            function: function.map(str::to_owned),
            in_pod: event.flags & Event::IN_POD != 0,
            table_full,
            ..Dropped::default()
        }
    }

    fn jump(&mut self, event: &Event) {
        if self.jumps.len() >= MAX_CHAINS {
            self.jumps.clear();
        }
        let (chain, jumps) = self.jumps.entry(event.buffer).or_default();
        // A chain that ends in its policy says nothing, so only a new chain or a repeat shows its end.
        if *chain != event.chain
            || jumps.first() == Some(&event.detail)
            || jumps.len() >= MAX_CHAINS
        {
            jumps.clear();
        }
        *chain = event.chain;
        jumps.push(event.detail);
    }

    fn verdict(&mut self, event: &Event, data: &[u8]) -> RuleHit {
        let jumps = self.jumps.remove(&event.buffer).filter(|(chain, _)| *chain == event.chain);
        RuleHit {
            family: event.code as u8,
            table: text(data, 0),
            base_chain: text(data, 1),
            jumps: jumps.map(|(_, jumps)| jumps).unwrap_or_default(),
            handle: (event.detail != 0).then_some(event.detail),
        }
    }
}

fn context(event: &Event, point: Point, clock: &Clock, secret: &RandomState) -> Context {
    let has = |flag| event.flags & flag != 0;
    let entry = || Entry {
        state: match event.ct_info % IP_CT_IS_REPLY {
            0 => EntryState::Established,
            1 => EntryState::Related,
            _ => EntryState::New,
        },
        is_reply: event.ct_info >= IP_CT_IS_REPLY,
        confirmed: event.ct_status & IPS_CONFIRMED != 0,
        original: tuple(event.ct_original),
        reply: tuple(event.ct_reply),
    };
    let [dst, src]: [[u8; 6]; 2] = zerocopy::transmute!(event.macs);
    Context {
        time: clock.at(event.time),
        point,
        buffer: BufferId(secret.hash_one(event.buffer)),
        link: IfIndex::new(event.ifindex),
        in_link: IfIndex::new(event.in_ifindex),
        route_link: IfIndex::new(event.route_ifindex),
        mark: event.mark,
        macs: has(Event::HAS_MACS).then_some(Macs { dst: Mac(dst), src: Mac(src) }),
        gso_size: event.gso_size,
        length_kib: event.length_kib,
        inner_at: (event.inner_at != 0).then_some(event.inner_at),
        tracking: match (has(Event::HAS_ENTRY), has(Event::UNTRACKED)) {
            (true, _) => Tracking::Entry(entry()),
            (_, true) => Tracking::Untracked,
            _ => Tracking::None,
        },
        nat: None,
    }
}

fn tuple(raw: tracer_common::Tuple) -> Tuple {
    Tuple {
        proto: Proto(raw.proto as u8),
        src: raw.src.into(),
        sport: u16::from_be(raw.sport),
        dst: raw.dst.into(),
        dport: u16::from_be(raw.dport),
    }
}

/// One of the two strings at the end of an event's data.
fn text(data: &[u8], index: usize) -> String {
    let field = data.get(TEXT_AT + index * TEXT_BYTES..).unwrap_or_default();
    let text = field.iter().take(TEXT_BYTES).take_while(|&&byte| byte != 0);
    String::from_utf8_lossy(&text.copied().collect::<Vec<_>>()).into_owned()
}

/// Conntrack's message from its format string, with an ellipsis for each value. None for a message
/// that only passes another on.
fn objection(format: &str, argument: &str) -> Option<String> {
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

/// From a `struct nf_nat_range2`. None where NAT only reserves the tuple that the flow already has.
fn nat_choice(event: &Event, range: &[u8], clock: &Clock) -> Option<NatChoice> {
    let (flags, rest) = u32::read_from_prefix(range).ok()?;
    let ([first, _last], rest) = <[[u8; 16]; 2]>::read_from_prefix(rest).ok()?;
    let ([low, high], _) = <[u16; 2]>::read_from_prefix(rest).ok()?;
    let original = tuple(event.ct_original);
    let (side, own) = match event.code {
        0 => (NatSide::Source, original.src),
        _ => (NatSide::Destination, original.dst),
    };
    let address = match own {
        _ if flags & NF_NAT_RANGE_MAP_IPS == 0 => own,
        IpAddr::V4(_) => IpAddr::from(*first.first_chunk::<4>()?),
        IpAddr::V6(_) => IpAddr::from(first),
    };
    let ports = (flags & NF_NAT_RANGE_PROTO_SPECIFIED != 0)
        .then_some((u16::from_be(low), u16::from_be(high)));
    let choice = NatChoice { time: clock.at(event.time), original, side, address, ports };
    (address != own || ports.is_some()).then_some(choice)
}

#[cfg(test)]
mod tests {
    use super::objection;

    #[test]
    fn conntracks_words_lose_their_format_codes() {
        let window = objection("SEQ is over upper bound %u (over the window)", "");
        assert_eq!(window.as_deref(), Some("SEQ is over upper bound … (over the window)"));
        assert_eq!(
            objection("packet (index %d) in dir %d", "").as_deref(),
            Some("packet (index …) in dir …")
        );
        assert_eq!(objection("%s", "bad checksum ").as_deref(), Some("bad checksum"));
        assert_eq!(objection("%pV", ""), None);
    }
}
