//! Tells user space of a request that has failed, if the token bucket of its server's symptoms allows.

use tracer_common::{EventSource, FailedRequestSection, RequestEnd, Tuple};

use super::{
    packet::{Failure, counted_packet},
    table::{Place, field},
};
use crate::{
    budget::Trigger,
    kernel::now,
    maps::is_watching,
    ring::{EventPriority, submit},
    sampler,
};

/// True if the packet is to be sampled.
#[unsafe(no_mangle)]
#[inline(never)]
pub(super) extern "C" fn report_failed_request() -> bool {
    // SAFETY: counting is over, so no earlier result is in use.
    let Some(packet) = unsafe { counted_packet() }.filter(|_| is_watching()) else { return false };
    let Failure { place, waited_us, end, is_from_client } = packet.failure;
    let Some(connection) = Place(place).connection() else { return false };
    let Tuple { src, dst, sport, dport, .. } = &packet.tuple;
    let (server, port) = if is_from_client { (dst, dport) } else { (src, sport) };
    if sampler::on_failed_request(server.last_word(), *port) == Trigger::None {
        return false;
    }
    submit::<FailedRequestSection, 0, Tuple>(
        EventSource::FailedRequest,
        EventPriority::NewFlow,
        #[inline(always)]
        |record| {
            (record.event.time, record.event.flags, record.event.captured) = (now(), 0, 0);
            let section = &mut record.section;
            section.tuple = packet.tuple;
            section.backend = field!(connection.head.key.backend);
            section.backend_port = field!(connection.head.key.backend_port);
            section.server_ttl = field!(connection.head.server_ttl);
            (section.is_from_client, section.waited_us) = (is_from_client.into(), waited_us);
            section.describe(
                RequestEnd::from_number(end),
                &connection.with_tracker(|it| it.request()),
            );
        },
    );
    true
}
