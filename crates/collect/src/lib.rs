//! The kernel and the node, as records.
//!
//! Each source has a folder: `links`, `drops`, `netfilter`, `ipvs`, `sockets`, `limiters`, `ovs`, `encryption`,
//! `stacked` and `bpf_programs`. A source implements `Collector`, and so owns its probes, the decoding of its events
//! and the facts that those need. `snapshot` reads all of the node at once, when a call seems to fail. `netlink` is the socket that they share. `probe` loads and attaches the programs,
//! `collectors` takes each event past every source, and `live` runs the threads. `reading` and `cluster_reading` read a node once, with no trace, and
//! `call` is the only code that sends a packet.
//!
//! The crate is internal to viptrace, and its Rust interface may change at any time.
#![cfg(target_os = "linux")]

mod bpf_programs;
pub mod call;
mod cgroup;
mod clock;
mod cluster_reading;
mod collector;
mod collectors;
mod drops;
mod encryption;
mod event;
mod ipvs;
mod limiters;
mod links;
pub mod live;
mod names;
mod nameservers;
mod neighbours;
mod netfilter;
mod netlink;
mod netns;
mod ovs;
mod probe;
mod reading;
mod snapshot;
mod sockets;
mod stacked;
mod stale_services;
mod survey;
mod sysctls;
mod throttle;

pub use bpf_programs::ProgramSurvey;
pub use cluster_reading::{ClusterReading, ReadRequest};
pub use encryption::{EncryptionSurvey, survey_encryption};
pub use netfilter::{LiveRuleset, NftraceKey, RulesetError};
pub use ovs::OvsSurvey;
pub use probe::{ProbeOptions, use_btf};
pub use reading::{NodeReading, has_pods};
pub use snapshot::take_snapshot;
pub use survey::try_probes;
pub use sysctls::{host_name, kernel_release};
