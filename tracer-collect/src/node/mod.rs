//! Facts about the node, as records: links, routes, neighbours, sysctls, rules and names.

mod conntrack;
mod enrich;
mod ipvs;
mod links;
mod netlink;
mod routes;
mod rules;
mod services;
mod settings;
mod throttle;
mod watch;

pub use enrich::Enricher;
pub use ipvs::virtual_services;
pub use netlink::Netlink;
pub use rules::Rules;
pub use settings::{global_settings, host_name, kernel_release, link_settings};
pub use watch::Watch;
