//! `viptrace watch`, which waits for faults on a node and keeps a capture of each.
//!
//! `live` runs a watch, and needs Linux and the feature of that name. `index` reads what a watch has kept, on any
//! system.

pub mod index;
#[cfg(all(feature = "live", target_os = "linux"))]
pub mod live;
