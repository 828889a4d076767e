//! For `viptrace watch`: decides which flows are sampled, and has `requests` count them all.
//!
//! Each packet is examined once, where it enters the node. Two things trigger the sampling of a flow:
//! - It shows a *symptom*: a packet is dropped, a TCP segment is retransmitted, or a request fails.
//! - It is a new call, and its destination's token bucket has a token. The rate is low, so every call to a quiet
//!   destination is sampled, and only a few to a busy one.
//!
//! A destination's rate rises for a while when it becomes *suspect*: a flow to it shows a symptom, or it resets a
//! connection, truncates a DNS answer or leaves a call unanswered. The calls after that are traced from their start.
//!
//! Calls to a loopback address are ignored, at `connect()`, on `lo` and at a drop alike. They stay between two
//! processes of one namespace, such as the kubelet and the runtime's streaming server, which end their connections with
//! resets as a matter of course.
//!
//! A false symptom costs only some events, and is no finding. So every table here may lose an entry to a collision, and
//! every race is tolerated.

mod connects;
mod drops;
mod packets;
mod tables;

pub(crate) use connects::{
    may_sample_connect, record_sampled_connect, sample_connect, take_sampled_socket,
};
pub(crate) use drops::{is_routine_drop, on_drop, on_failed_request, on_failure, wants_udp_calls};
pub(crate) use packets::{SamplingPoint, examine};
pub(crate) use tables::has_been_called;
