//! The key and value layouts of Cilium's and Calico's service and backend maps.
//!
//! These are internal to each product and change between releases. A map is read only if its name,
//! its sizes and any BTF that it has match a known layout.

use tracer_model::{
    net::Endpoint,
    record::{Product, TrafficPolicy},
};

use crate::{
    netlink::{field, ip_of_length, octets, word},
    probe::{MapTypeLayout, PinnedMap},
};

/// An entry with more backends than this is not read.
const MAX_BACKENDS: u32 = 1024;

/// The layout of one product's service map and backend map, for one IP family.
#[derive(Clone, Copy)]
pub(super) struct ServiceMapLayout {
    pub product: Product,
    pub is_ipv6: bool,
}

/// The allowed sizes of a key or a value, and the offsets of the fields that are read.
struct Expected<'a>(&'a [usize], &'a [(&'a str, usize)]);

impl Expected<'_> {
    /// A map that the agent created has no BTF, so only its size is checked. With BTF, a field may
    /// have been renamed, but must not have moved.
    fn fits(&self, shape: &MapTypeLayout) -> bool {
        let (Self(sizes, fields), members) = (self, &shape.members);
        let is_at_offset = |&(name, offset): &(&str, usize)| {
            let has_name = members.iter().any(|it| it.name == name);
            members.iter().any(|it| it.offset == offset && (it.name == name || !has_name))
        };
        sizes.contains(&shape.size) && (members.is_empty() || fields.iter().all(is_at_offset))
    }
}

impl ServiceMapLayout {
    /// The service map's name, without the suffix that gives its layout's version.
    pub(super) fn name_prefix(self) -> String {
        let family = if self.is_ipv6 { 6 } else { 4 };
        match self.product {
            Product::Cilium => format!("cilium_lb{family}_services"),
            Product::Calico => format!("cali_v{family}_nat_fe"),
        }
    }

    /// The name of the supported service map, and the names that its backend map may have.
    pub(super) fn names(self) -> (String, Vec<String>) {
        let (name_prefix, family) = (self.name_prefix(), if self.is_ipv6 { 6 } else { 4 });
        match self.product {
            Product::Cilium => (
                name_prefix + "_v2",
                [3, 2].map(|version| format!("cilium_lb{family}_backends_v{version}")).into(),
            ),
            Product::Calico => (name_prefix + "3", vec![format!("cali_v{family}_nat_be")]),
        }
    }

    fn address_bytes(self) -> usize {
        if self.is_ipv6 { 16 } else { 4 }
    }

    pub(super) fn fits(self, services: &PinnedMap, backends: &PinnedMap) -> bool {
        let address = self.address_bytes();
        // In order: service key, service value, backend key, backend value.
        let expected = match self.product {
            Product::Cilium => [
                Expected(
                    &[address + 8],
                    &[
                        ("address", 0),
                        ("dport", address),
                        ("backend_slot", address + 2),
                        ("proto", address + 4),
                        ("scope", address + 5),
                    ],
                ),
                Expected(&[12], &[("backend_id", 0), ("count", 4)]),
                Expected(&[4], &[]),
                Expected(&[address + 4, address + 8], &[("address", 0), ("port", address)]),
            ],
            Product::Calico => [
                Expected(
                    &[2 * address + 8],
                    &[("addr", 4), ("port", address + 4), ("protocol", address + 6)],
                ),
                Expected(&[20], &[("id", 0), ("count", 4), ("local", 8), ("flags", 16)]),
                Expected(&[8], &[("id", 0), ("ordinal", 4)]),
                Expected(&[address + 4], &[("addr", 0), ("port", address)]),
            ],
        };
        let (Some(services), Some(backends)) = (services.shapes(), backends.shapes()) else {
            return false;
        };
        let shapes = services.iter().chain(&backends);
        expected.iter().zip(shapes).all(|(expected, shape)| expected.fits(shape))
    }

    pub(super) fn look_up(
        self,
        service: Endpoint,
        services: &PinnedMap,
        backends: &PinnedMap,
    ) -> ServiceLookup {
        match self.product {
            Product::Cilium => self.in_cilium(service, services, backends),
            Product::Calico => self.in_calico(service, services, backends),
        }
    }

    /// Before Cilium 1.17 the protocol in the key is always 0, so that is tried second.
    fn in_cilium(
        self,
        service: Endpoint,
        services: &PinnedMap,
        backends: &PinnedMap,
    ) -> ServiceLookup {
        let scope = |proto, scope| {
            let slot = |slot: u16| {
                let (address, port) = (octets(service.address), service.port.to_be_bytes());
                services.get(
                    &[&address[..], &port, &slot.to_ne_bytes(), &[proto, scope, 0, 0]].concat(),
                )
            };
            let backend = |id: &[u8]| self.backend(&backends.get(id)?, service, u16::from_be_bytes);
            Some(CiliumScope::read(&slot(0)?, |index| backend(slot(index)?.get(..4)?)))
        };
        let found =
            [service.proto.0, 0].into_iter().find_map(|it| Some((scope(it, 0)?, scope(it, 1))));
        match found {
            None => ServiceLookup::Missing,
            Some((Some(only), None)) => only.alone(),
            Some((Some(external), Some(Some(internal)))) => CiliumScope::both(external, internal),
            Some(_) => ServiceLookup::Opaque,
        }
    }

    /// Calico's service map is an LPM trie. The key's prefix covers the address, the port and the
    /// protocol, and none of the source address after them.
    fn in_calico(
        self,
        service: Endpoint,
        services: &PinnedMap,
        backends: &PinnedMap,
    ) -> ServiceLookup {
        let address = octets(service.address);
        let prefix = 8 * (address.len() as u32 + 3);
        let any_source = vec![0; address.len() + 1];
        let (prefix, port) = (prefix.to_ne_bytes(), service.port.to_ne_bytes());
        let key = [&prefix[..], &address, &port, &[service.proto.0], &any_source].concat();
        let Some(head) = services.get(&key) else { return ServiceLookup::Missing };
        // A count of `u32::MAX` marks the entry that drops sources outside
        // `loadBalancerSourceRanges`.
        let (Some(id), Some(count @ ..=MAX_BACKENDS)) = (word(&head, 0), word(&head, 4)) else {
            return ServiceLookup::Opaque;
        };
        let read = |index: u32| {
            let value = backends.get([id, index].map(u32::to_ne_bytes).as_flattened())?;
            self.backend(&value, service, u16::from_ne_bytes)
        };
        let (Some(all), Some(local), Some(flags)) =
            ((0..count).map(read).collect(), word(&head, 8), word(&head, 16))
        else {
            return ServiceLookup::Opaque;
        };
        calico_entry(all, local, flags)
    }

    fn backend(
        self,
        value: &[u8],
        service: Endpoint,
        port: fn([u8; 2]) -> u16,
    ) -> Option<Endpoint> {
        let address = ip_of_length(value.get(..self.address_bytes())?)?;
        Some(Endpoint::new(address, port(field(value, self.address_bytes())?), service.proto))
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum ServiceLookup {
    Missing,
    Backends {
        all: Vec<Endpoint>,
        no_local_backend: Vec<TrafficPolicy>,
    },
    /// The entry is not a simple list of backends, or it changed while it was read.
    Opaque,
}

/// If the flag for the caller's traffic policy is set, `calico_nat_lookup` uses only the first
/// `local` backends.
fn calico_entry(all: Vec<Endpoint>, local: u32, flags: u32) -> ServiceLookup {
    const EXTERNAL_LOCAL: u32 = 1;
    const INTERNAL_LOCAL: u32 = 1 << 1;
    const NAT_EXCLUDE: u32 = 1 << 2;
    if flags & NAT_EXCLUDE != 0 {
        return ServiceLookup::Opaque;
    }
    let are_all_remote = local == 0 && !all.is_empty();
    let no_local_backend = policies(
        are_all_remote && flags & INTERNAL_LOCAL != 0,
        are_all_remote && flags & EXTERNAL_LOCAL != 0,
    );
    ServiceLookup::Backends { all, no_local_backend }
}

fn policies(internal: bool, external: bool) -> Vec<TrafficPolicy> {
    let both = [(TrafficPolicy::Internal, internal), (TrafficPolicy::External, external)];
    both.into_iter().filter_map(|(policy, is_chosen)| is_chosen.then_some(policy)).collect()
}

/// A Service's backends in one of Cilium's lookup scopes. Under a `Local` traffic policy, the agent
/// leaves out the backends on other nodes.
struct CiliumScope {
    flags: u16,
    backends: Vec<Endpoint>,
}

impl CiliumScope {
    // Cilium's `SVC_FLAG_*`, with `flags2` in the high byte. `EXPOSED` joins the flags for an
    // external IP, a NodePort and a load balancer.
    const EXPOSED: u16 = 1 | 1 << 1 | 1 << 5;
    const EXTERNAL_LOCAL: u16 = 1 << 2;
    const LOCAL_REDIRECT: u16 = 1 << 8;
    const TO_PROXY: u16 = 1 << 10;
    const INTERNAL_LOCAL: u16 = 1 << 12;

    /// Slot 0, `head`, has the number of backends, and each further slot has one backend's id.
    /// `None` if the entry is not a simple list, as when it redirects to a proxy.
    fn read(head: &[u8], in_slot: impl Fn(u16) -> Option<Endpoint>) -> Option<Self> {
        let (count, flags) =
            (u16::from_ne_bytes(field(head, 4)?), u16::from_le_bytes(field(head, 8)?));
        if flags & (Self::TO_PROXY | Self::LOCAL_REDIRECT) != 0 || u32::from(count) > MAX_BACKENDS {
            return None;
        }
        Some(Self { flags, backends: (1..=count).map(in_slot).collect::<Option<_>>()? })
    }

    fn is_empty_under(&self, flag: u16) -> bool {
        self.backends.is_empty() && self.flags & flag != 0
    }

    /// The result for a Service with one scope. A ClusterIP's entry has the flag for
    /// `externalTrafficPolicy` too, although that does not apply to it.
    fn alone(self) -> ServiceLookup {
        let is_exposed = self.flags & Self::EXPOSED != 0;
        let no_local_backend = policies(
            self.is_empty_under(Self::INTERNAL_LOCAL),
            self.is_empty_under(Self::EXTERNAL_LOCAL) && is_exposed,
        );
        ServiceLookup::Backends { all: self.backends, no_local_backend }
    }

    /// If only one of its two traffic policies is `Local`, a Service has scope 1 for callers on the
    /// node and scope 0 for all others.
    fn both(external: Self, internal: Self) -> ServiceLookup {
        let no_local_backend = policies(
            internal.is_empty_under(Self::INTERNAL_LOCAL) && !external.backends.is_empty(),
            external.is_empty_under(Self::EXTERNAL_LOCAL) && !internal.backends.is_empty(),
        );
        let mut all = external.backends;
        all.retain(|backend| !internal.backends.contains(backend));
        all.extend(internal.backends);
        ServiceLookup::Backends { all, no_local_backend }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::Member;

    #[test]
    fn a_shape_fits_by_its_size_and_by_the_offsets_of_its_fields() {
        let fits = |size, members: &[(&str, usize)]| {
            let members =
                members.iter().map(|&(name, offset)| Member { name: name.to_owned(), offset });
            Expected(&[8], &[("id", 0), ("count", 4)])
                .fits(&MapTypeLayout { size, members: members.collect() })
        };
        assert!(
            fits(8, &[])
                && fits(8, &[("id", 0), ("count", 4)])
                && fits(8, &[("index", 0), ("total", 4)])
        );
        assert!(!fits(12, &[]));
        assert!(!fits(8, &[("count", 0), ("id", 4)]));
        assert!(!fits(8, &[("whole", 0)]));
    }
}
