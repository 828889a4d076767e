//! Groups probe hits into packets, and packets into flows.
//!
//! **Packets.** Each probe reports an skb's address and its headers. The address alone does not identify a packet:
//! the kernel reuses a freed skb at once, and `skb_clone` gives one packet several, as when a bridge floods a
//! frame. The headers alone do not either, since NAT rewrites them. So a hit joins the last packet in its skb if
//! the fields that NAT leaves alone (the fingerprint) agree and the packet can have got there. Failing that, it
//! joins a recent packet of its flow as a clone, or starts a new packet. `packet` has these tests.
//!
//! **Flows.** A flow is found by any tuple that it has had: conntrack's original and reply tuples, and whatever its
//! packets showed where no entry records a rewrite. A trace can start in mid-connection, so which end is the client
//! may be learnt late. Packets therefore store `forward`, which is whether they travel as the flow's first packet
//! did, and get conntrack's `Direction` only when they are emitted.
//!
//! **Emitting.** The [`Tracker`] emits a [`Packet`] once it has had no hit for 100 ms. Only then is its
//! [`Disposition`] known: a `kfree_skb` may be of a clone, and a packet that crossed a veth may yet be dropped in
//! the pod. A packet that has neither left nor been dropped is waiting in some queue, such as an unresolved
//! neighbour's. It is held, and emitted a second time if it moves.

mod consumed;
mod esp;
mod hop;
mod key;
mod numbered;
mod packet;
mod programs;
mod progress;
mod state;
mod steps;
mod table;
mod tracker;
mod transparent;

pub use hop::{Disposition, Hop, PacketDrop};
pub use packet::{Packet, PacketId, ProbeHit};
pub(crate) use progress::{Crossing, FlowProgress, RequestState, is_before};
pub use state::{Flow, FlowEnds, ProxiedCall};
pub(crate) use steps::steps;
pub use steps::{Step, StepKind};
pub(crate) use tracker::{Tracker, before_change};
