//! For `viptrace watch`: looks at every packet for a reason to follow its flow, and counts the rest.
//!
//! A packet is examined once, where it enters the node. There are two kinds of reason. A flow shows a sign of
//! harm itself: it is dropped, or a segment is sent again. Or it is a new call, and its destination has an
//! allowance left. That allowance is small, so that a destination that is seldom called is followed whole, and a
//! busy one only by a sample. It grows for a while when the destination becomes suspect: it resets a connection,
//! answers a query with an error, or leaves a call or a request unanswered. Those signs come too late for the
//! flow that shows them, so it is the calls after it that show the cause.
//!
//! Calls to a loopback address are passed over, at `connect()`, on `lo` and at a drop alike. They stay between two
//! programs of one namespace, such as the kubelet and the runtime's streaming server, which end their connections
//! with resets in the ordinary course of things.
//!
//! A sign costs no more than some events, and is no finding. So every table here may lose an entry to a
//! collision, and every race is tolerated.

mod connects;
mod drops;
mod packets;
mod tables;

pub(crate) use connects::{
    may_sample_connect, record_sampled_connect, sample_connect, take_sampled_socket,
};
pub(crate) use drops::{is_routine_drop, on_drop, on_failure, wants_udp_calls};
pub(crate) use packets::{SamplingPoint, examine};
