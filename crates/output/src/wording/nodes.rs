//! What the traces of several nodes show together.

use tracer_analysis::Notice;
use tracer_model::{
    finding::{Cause, MissingPacket},
    packet::Headers,
};

use super::draft::{Draft, EvidenceLabel::*, noun, tunnel_traffic};

/// Such as ` in VXLAN`.
pub(super) fn carrier(headers: &Headers) -> String {
    headers.tunnel.map_or(String::new(), |tunnel| format!(" in {}", tunnel.kind.title()))
}

pub fn notice(notice: &Notice) -> String {
    match notice {
        Notice::PacketsOnly { node } => format!(
            "{node} is an ordinary packet capture. It has no drops, rules, conntrack, routes, sockets or names, so \
             only what packets alone show is found."
        ),
        Notice::Continued { node, time } => {
            format!("The trace of {node} goes on in a later file, from {:.3}.", time.timestamp())
        }
        Notice::CutShort { node, time } => {
            format!(
                "warning: the capture of {node} was cut short at {:.3}; what came before is shown",
                time.timestamp()
            )
        }
        Notice::ClockDiffers { node, reference, by, is_ahead } => {
            let (by, side) = (by.as_secs_f64(), if *is_ahead { "ahead of" } else { "behind" });
            format!(
                "The clock of {node} is {by:.3} s {side} that of {reference}, by which its times are shown."
            )
        }
    }
}

impl Draft<'_> {
    /// The draft has the words of the guess.
    pub(super) fn never_arrived(self, packet: &MissingPacket, guess: &Cause) -> Self {
        let MissingPacket { headers, from, to, link, .. } = packet;
        let outer =
            headers.tunnel.map_or(String::new(), |tunnel| format!(" inside {}", tunnel.outer));
        let noun = noun(headers.transport, packet.direction);
        let clocks = match packet.receiver_was_traced {
            true => format!(
                "{to} was being traced then if the clocks agree; no packet is in both captures to check that"
            ),
            false => format!(
                "by its own clock {to} was not being traced then; this holds only if the clocks differ"
            ),
        };
        let lost = format!("{to} lost events, and this packet's may be among them");
        let mut draft = self
            .seen(format!("the {noun} {} left {from} by {link}{outer}", headers.tuple))
            .seen(format!("{to} did not see it arrive"))
            .add_if(packet.receiver_lost_events, Also, &lost)
            .add_if(!packet.clocks_compared, Also, &clocks);
        let has_own_fix = match guess {
            Cause::TunnelSilent { fault, .. } => fault.is_some(),
            Cause::NoReply { hint, .. } => matches!(hint, Some(hint) if hint.is_a_fault()),
            // Another guess, such as at the MTU, says why packets go missing, and gains only the evidence.
            _ => return draft,
        };
        draft.wording.message =
            format!("packets left {from}{}, and never reached {to}", carrier(headers));
        match headers.tunnel {
            _ if has_own_fix && packet.left_the_guesser => draft,
            Some(tunnel) => draft.fix(format!(
                "allow {} from {from} to {to} in the firewalls and security groups between them",
                tunnel_traffic(tunnel.outer)
            )),
            None => draft.fix(format!(
                "have the network between {from} and {to} carry packets from {} to {}: check its routes, its \
                 firewalls, and a cloud's check of source and destination addresses",
                headers.tuple.src, headers.tuple.dst
            )),
        }
    }
}
