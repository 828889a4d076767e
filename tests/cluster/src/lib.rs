//! Real Kubernetes components in throwaway namespaces, for viptrace's tests. It needs root.
//!
//! etcd, kube-apiserver, kube-proxy, kubectl, CoreDNS and the CNI plugins come from the conda-forge prefix
//! that `VIPTRACE_K8S` names. containerd, runc, `cc`, `curl`, `openssl`, `tar`, iproute2 and
//! util-linux come from `PATH`. Each part stops its processes and removes its files when dropped.
//!
//! ```no_run
//! use viptrace_cluster_lab::{CniBridge, ControlPlane, KubeProxy, Netns, ProxyMode, objects};
//!
//! let node = Netns::node()?;
//! let api = ControlPlane::start(&node)?;
//! let bridge = CniBridge::new(&node, &["10.244.1.0/24"])?;
//! let pod = bridge.add_pod("shop", "web-a")?;
//! api.create_pod("shop", "web-a", "node1", &pod.addresses)?;
//! api.create(&[
//!     objects::node("node1", Netns::NODE_ADDRESS, &["10.244.1.0/24"]),
//!     objects::service("shop", "web", "10.96.0.10"),
//!     objects::slice("shop", "web", &[objects::endpoint("web-a", pod.addresses[0], "node1")]),
//! ])?;
//! let proxy = KubeProxy::start(&api, ProxyMode::Nftables, "node1", "10.244.0.0/16")?;
//! # anyhow::Ok(())
//! ```

mod cni;
mod containerd;
mod control_plane;
mod coredns;
mod cri;
mod guest;
mod image;
mod netns;
pub mod objects;
mod process;
mod proxy;

pub use cni::{CniBridge, CniPod};
pub use containerd::Containerd;
pub use control_plane::{ControlPlane, User};
pub use coredns::CoreDns;
pub use guest::GuestNode;
pub use netns::Netns;
pub use process::{Daemon, wait_for};
pub use proxy::{KubeProxy, ProxyMode};
