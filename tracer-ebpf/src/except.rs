//! The flows that the user wants left out.
//!
//! A flow is judged as its client sent it. Its later packets may have other addresses, so each packet that is left
//! out leaves a note by which the next, and its reply, are known.

use tracer_common::{ConditionKey, ConditionKind, ProbeConfig, Tuple};

use crate::maps::{config, holds, holds_number, memory};

/// Whether a request has one of the values that are left out.
#[inline(never)]
pub(crate) fn excepts(request: &Tuple) -> bool {
    config().has(ProbeConfig::EXCEPT)
        && (holds(ConditionKind::ExceptSrc, 0, &request.src)
            || holds(ConditionKind::ExceptDst, 0, &request.dst)
            || holds(ConditionKind::ExceptPort, 0, &ConditionKey::port_address(request.sport))
            || holds(ConditionKind::ExceptPort, 0, &ConditionKey::port_address(request.dport))
            || holds_number(ConditionKind::ExceptProto, request.proto))
}

/// `request` is the packet's flow as its client sent it, as far as is known here.
#[inline(always)]
pub(crate) fn is_left_out(packet: &Tuple, request: &Tuple) -> bool {
    let is_excepted = excepts(request);
    let (note, hash) = memory().left_out(packet);
    if is_excepted {
        note.set(hash);
    }
    note.get() == hash
}
