//! Loads the probes, attaches them and reads what they write. The only user of aya.

mod btf;
mod cast;
mod clsact;
mod conditions;
mod detach;
mod errors;
mod expression;
mod foreign;
mod functions;
mod image;
mod instruction;
mod layout;
mod modules;
mod optional;
mod options;
mod programs;
mod request_counters;
mod ring;
mod rtnl_backoff;
mod site;
mod start;
mod tc;
mod tracer;
mod types;

#[cfg(test)]
pub(crate) use btf::Member;
pub(crate) use errors::lift_limits;
pub use errors::require_privileges;
pub(crate) use foreign::{
    AttachType, LoadedKinds, MapTypeLayout, PinnedMap, ProgramNames, ProgramType,
    attached_to_cgroup, attached_to_link,
};
pub(crate) use functions::Functions;
pub(crate) use layout::{built_in, module_drop_reasons, modules};
pub(crate) use modules::{Modules, loaded_modules};
pub use options::ProbeOptions;
pub(crate) use ring::{Batch, EventRing};
pub(crate) use site::{DROPS, FUNCTIONS, Probe, TC, missing_probe};
pub(crate) use start::{KernelSupport, Loaded};
pub(crate) use tracer::Tracer;
pub use types::use_btf;
