//! The filter's exceptions: the flows that the user wants left out.
//!
//! An exception applies to a flow as its client sent it. After NAT its later packets may have other addresses, so the
//! hash of each excluded packet's tuple is cached. The next packet with that tuple, and its reply, are excluded by
//! that.

use tracer_common::{ConditionKey, ConditionKind, ProbeConfig, Tuple};

use crate::{
    cache::cache,
    filter::{is_listed, is_number_listed},
    maps::config,
};

/// Whether a request has an address, a port or a protocol that is excepted.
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
