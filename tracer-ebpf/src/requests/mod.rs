//! For `viptrace watch`: counts every request and its outcome, by service and backend.
//!
//! A connection is followed on its client's side of any NAT. So a request counts where it enters the node, and an
//! answer where it has the tuple that the client expects. The backend is learnt when the same packet leaves, which it
//! does on the same CPU and with the same sequence number, whichever dataplane has translated it.
//!
//! A failure is a symptom, so the packet that shows it is sampled. Its flow's earlier packets were not, and a
//! [`FailedRequestSection`](tracer_common::FailedRequestSection) tells the analysis what they would have shown.
//!
//! The functions that do the work are global, so that the verifier checks them once. Those take only scalars, so the
//! packet is handed over in a per-CPU [`CountedPacket`].

mod dns;
mod failure;
mod packet;
mod rows;
mod table;
mod tcp;

pub(crate) use packet::{CountedKind, CountedPacket, counted_packet};

use self::tcp::Sender;
use crate::{budget::Trigger, kernel::hide_from_verifier};

/// Counts the packet that the sampler has left in [`counted_packet`], if it has left one. `trigger` is what the sampler
/// has made of it, and a failure that is to be sampled takes its place.
///
/// A program calls it from its own frame. Below the sampler's, the chain of calls would need too much stack for Linux 5.10.
#[inline(always)]
pub(crate) fn count_after(trigger: Trigger) -> Trigger {
    let mut trigger =
        if count() && failure::report_failed_request() { Trigger::Symptom } else { trigger };
    if trigger != Trigger::None {
        hide_from_verifier(&mut trigger);
    }
    trigger
}

#[inline(always)]
fn count() -> bool {
    // SAFETY: the sampler is done with its own, and this one is not kept.
    let Some(packet) = (unsafe { counted_packet() }) else { return false };
    match core::mem::replace(&mut packet.kind, CountedKind::None) {
        CountedKind::None => false,
        CountedKind::Dns => dns::count_dns(),
        CountedKind::Tcp => {
            let found = tcp::find_connection();
            match found >> u16::BITS {
                Sender::CLIENT => tcp::count_client_segment(found as u16 as u32),
                Sender::SERVER => tcp::count_server_segment(found as u16 as u32),
                _ => false,
            }
        }
    }
}
