//! The flows that the user wants left out.
//!
//! A flow is judged as its client sent it. Its later packets may have other addresses, so each packet that is left
//! out leaves a note by which the next, and its reply, are known.

use tracer_common::{ConditionKey, ConditionKind, ProbeConfig, Tuple};

use crate::{
    cache::cache,
    filter::{is_listed, is_number_listed},
    maps::config,
};

/// Whether a request has one of the values that are left out.
#[inline(never)]
pub(crate) fn matches_except(request: &Tuple) -> bool {
    config().has(ProbeConfig::EXCEPT)
        && (is_listed(ConditionKind::ExceptSrc, 0, &request.src)
            || is_listed(ConditionKind::ExceptDst, 0, &request.dst)
            || is_listed(ConditionKind::ExceptPort, 0, &ConditionKey::port_address(request.sport))
            || is_listed(ConditionKind::ExceptPort, 0, &ConditionKey::port_address(request.dport))
            || is_number_listed(ConditionKind::ExceptProto, request.proto))
}

/// `request` is the packet's flow as its client sent it, as far as is known here.
#[inline(always)]
pub(crate) fn is_excluded(packet: &Tuple, request: &Tuple) -> bool {
    let is_excepted = matches_except(request);
    let (slot, hash) = cache().excluded(packet);
    if is_excepted {
        slot.set(hash);
    }
    slot.get() == hash
}
