//! Holds a dropped packet against IPsec's policies and states.

use tracer_model::{
    decision::Engine,
    facts::Facts,
    net::Tuple,
    record::{Dropped, Esp, IpsecFault, IpsecPolicy, IpsecTemplate, LinkKind, Observation},
};

use super::xfrm::{Policy, Side, Tables};

/// How a packet was seen to come in.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    /// Before any NAT, which is how inbound policies see it.
    pub tuple: Tuple,
    pub esp: Option<Esp>,
}

/// Whether IPsec can be behind a drop. The kernel gives it a reason in few places, and from 5.18 only.
pub(super) fn may_be_ipsecs(dropped: &Dropped) -> bool {
    const FUNCTIONS: &[&str] = &["xfrm", "esp", "vti", "ip_forward", "ip6_forward", "dst_discard"];
    dropped.reason_is(&["XFRM_POLICY"])
        || (dropped.engine() == Engine::Unknown && dropped.freed_in(FUNCTIONS))
}

/// For an ESP packet that came for the node.
pub(super) fn of_esp(tables: &Tables, Esp { outer, spi }: Esp) -> Option<IpsecFault> {
    let usable = tables.states.iter().filter(|state| state.has_keys && state.dst == outer.dst);
    match usable.clone().find(|state| state.spi == spi) {
        Some(state) if state.integrity_failures > 0 => Some(IpsecFault::WrongKey { spi }),
        Some(_) => None,
        None => {
            let known = usable.filter(|state| state.src == outer.src).map(|state| state.spi);
            Some(IpsecFault::UnknownSpi { spi, known: known.collect() })
        }
    }
}

/// For any other packet. The kernel checks the way in before the way out.
pub(super) fn of_plain(
    tables: &Tables,
    observation: &Observation,
    arrival: Option<Arrival>,
    facts: &Facts,
) -> Option<IpsecFault> {
    arrival
        .and_then(|arrival| inbound(tables, observation, arrival, facts))
        .or_else(|| outbound(tables, observation, facts))
}

fn is_device(kind: &LinkKind) -> bool {
    *kind == LinkKind::Ipsec
}

fn inbound(
    tables: &Tables,
    observation: &Observation,
    arrival: Arrival,
    facts: &Facts,
) -> Option<IpsecFault> {
    let side =
        if facts.is_local(observation.headers.wire().dst) { Side::In } else { Side::Forward };
    let at = &observation.context;
    let policy = tables.policy(side, arrival.tuple, at.mark, facts.link_is(at.in_link, is_device));
    match (policy, policy.and_then(|policy| policy.template), arrival.esp) {
        (Some(policy), ..) if policy.blocks => Some(IpsecFault::Blocked(record(policy, None))),
        (Some(policy), Some(wanted), None) => {
            Some(IpsecFault::Unencrypted(record(policy, Some(wanted))))
        }
        (_, Some(wanted), Some(esp)) if is_made_for(tables, esp, wanted) => None,
        (.., Some(esp)) => Some(IpsecFault::NoPolicy { peer: esp.outer.src }),
        (_, None, None) | (None, ..) => None,
    }
}

fn is_made_for(tables: &Tables, esp: Esp, wanted: IpsecTemplate) -> bool {
    let has_reqid = wanted.reqid == 0
        || tables.states.iter().any(|it| (it.spi, it.reqid) == (esp.spi, wanted.reqid));
    has_reqid && (wanted.src.is_unspecified() || wanted.src == esp.outer.src)
}

fn outbound(tables: &Tables, observation: &Observation, facts: &Facts) -> Option<IpsecFault> {
    let (at, tuple) = (&observation.context, observation.headers.wire());
    let policy = tables.policy(Side::Out, tuple, at.mark, facts.link_is(at.link, is_device))?;
    if policy.blocks {
        return Some(IpsecFault::Blocked(record(policy, None)));
    }
    let wanted = match policy.template? {
        template if template.dst.is_unspecified() => {
            IpsecTemplate { src: tuple.src, dst: tuple.dst, ..template }
        }
        template => template,
    };
    let mut states = tables
        .states
        .iter()
        .filter(|it| (it.dst, it.reqid) == (wanted.dst, wanted.reqid))
        .peekable();
    let is_negotiating = states.peek().is_some();
    if states.any(|state| state.has_keys) {
        return None;
    }
    Some(IpsecFault::NoState { policy: record(policy, Some(wanted)), is_negotiating })
}

fn record(policy: &Policy, template: Option<IpsecTemplate>) -> IpsecPolicy {
    IpsecPolicy { from: policy.from, to: policy.to, template }
}
