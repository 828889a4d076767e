//! The cluster's DNS service, and the services that a name that was not found may have meant.

use std::net::IpAddr;

use tracer_model::{
    cluster::{Directory, ObjectName, Service},
    facts::Facts,
    finding::{
        DnsClient, FailedLookup, ForeignNameserver, MissingName, NameLikeness, NearestService,
    },
    named::NamedEndpoint,
    net::{Endpoint, Proto, is_link_local, is_private},
    packet::Dns,
};

/// What kubeadm, Kubespray, RKE2 and OpenShift call it.
pub fn cluster_dns_names() -> [ObjectName; 4] {
    [
        ObjectName::new("kube-system", "kube-dns"),
        ObjectName::new("kube-system", "coredns"),
        ObjectName::new("kube-system", "rke2-coredns-rke2-coredns"),
        ObjectName::new("openshift-dns", "dns-default"),
    ]
}

/// The cluster's DNS service, if `nameserver` is neither a service, a pod nor a cache on the node.
pub fn bypassed(facts: &Facts, nameserver: IpAddr) -> Option<NamedEndpoint> {
    let at = |address| Endpoint::new(address, Dns::PORT, Proto::UDP);
    let is_clusters =
        facts.name(at(nameserver)).is_some() || facts.virtual_service(at(nameserver)).is_some();
    if is_clusters || facts.is_local(nameserver) {
        return None;
    }
    let service = cluster_dns_names().into_iter().find_map(|name| facts.cluster.service(&name))?;
    let address =
        service.cluster_ip(nameserver.is_ipv6()).or(service.addresses.first().copied())?;
    Some(NamedEndpoint { at: at(address), name: Some(service.name.clone()) })
}

pub fn client(directory: &Directory, address: IpAddr) -> Option<DnsClient> {
    let pod = directory.pod_at(address)?;
    Some(DnsClient { pod: pod.name.clone(), policy: pod.detail.as_ref()?.dns_policy })
}

/// For a pod's nameserver that does not answer. Only an address that could be a mistaken cluster IP is in question: a public or
/// a cloud's resolver is set on purpose.
pub fn foreign_nameserver(
    facts: &Facts,
    pod: IpAddr,
    nameserver: IpAddr,
) -> Option<ForeignNameserver> {
    let is_from_pod = facts.cluster.pod_at(pod).is_some()
        || (facts.pod_networks(pod).contains(pod) && !facts.is_local(pod));
    let could_be_service = is_private(nameserver)
        && !is_link_local(nameserver)
        && !facts.may_be_in_cluster(nameserver)
        && facts
            .route(tracer_model::facts::RouteQuery::to(nameserver))
            .route
            .is_none_or(|it| it.to.prefix_len() == 0);
    let cluster_dns = bypassed(facts, nameserver).filter(|_| is_from_pod && could_be_service)?;
    Some(ForeignNameserver { nameserver, cluster_dns, client: client(&facts.cluster, pod) })
}

pub fn missing_name(
    facts: &Facts,
    lookup: &FailedLookup,
    from: IpAddr,
    nameserver: IpAddr,
) -> MissingName {
    let by_search = lookup.search.iter().find_map(|it| it.split_once(".svc.")).map(|(it, _)| it);
    let own = facts.cluster.pod_at(from).map(|it| &*it.name.namespace).or(by_search);
    MissingName {
        nearest: ServiceQuery::of(&lookup.name, own)
            .and_then(|it| it.nearest(facts.cluster.services())),
        client: client(&facts.cluster, from),
        bypassed: bypassed(facts, nameserver),
        is_from_node: facts.is_local(from),
    }
}

/// The service that a name asks for, if it has the form of one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ServiceQuery {
    name: String,
    namespace: Option<String>,
    /// The name has two labels and no `svc`, so it may as well be a domain such as `example.org`.
    may_be_outside: bool,
}

impl ServiceQuery {
    /// `own` is the client's namespace, which the search path adds to a name of one label.
    pub fn of(name: &str, own: Option<&str>) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        let labels: Vec<_> = name.split('.').collect();
        let svc = labels.iter().position(|it| *it == "svc");
        let (name, namespace) = match &labels[..svc.unwrap_or(labels.len())] {
            [name] => (name, own),
            [name, namespace] => (name, Some(*namespace)),
            _ => return None,
        };
        let may_be_outside = svc.is_none() && labels.len() == 2;
        Some(Self {
            name: (*name).to_owned(),
            namespace: namespace.map(str::to_owned),
            may_be_outside,
        })
    }

    pub fn nearest<'a>(
        &self,
        services: impl Iterator<Item = &'a Service>,
    ) -> Option<NearestService> {
        let alike = services.filter_map(|it| Some((self.likeness(&it.name)?, &it.name)));
        alike.min().map(|(likeness, name)| NearestService { name: name.clone(), likeness })
    }

    fn likeness(&self, service: &ObjectName) -> Option<NameLikeness> {
        let is_elsewhere = self.namespace.as_ref() != Some(&service.namespace);
        let edits = slip(&self.name, &service.name)?;
        let has_like_namespace =
            self.namespace.as_ref().and_then(|it| slip(it, &service.namespace)).is_some();
        if self.may_be_outside && !has_like_namespace && (edits > 0 || self.is_domain()) {
            return None;
        }
        Some(match (edits, is_elsewhere) {
            (0, false) => NameLikeness::Exact,
            (0, true) => NameLikeness::OtherNamespace,
            _ => NameLikeness::Misspelt { edits, is_elsewhere },
        })
    }

    /// Whether its second label looks like a top-level domain.
    fn is_domain(&self) -> bool {
        let is_one = |it: &String| {
            it.len() <= 3 || ["internal", "local", "example", "invalid", "test"].contains(&&**it)
        };
        self.namespace.as_ref().is_some_and(is_one)
    }
}

/// How many letters two names differ by, if so few that one may be a slip for the other. A short name is near too many others.
fn slip(typed: &str, real: &str) -> Option<usize> {
    let allowed = match typed.len().max(real.len()) {
        ..4 => 0,
        4..8 => 1,
        _ => 2,
    };
    let is_like_in_length = typed.len().abs_diff(real.len()) <= allowed;
    is_like_in_length.then(|| strsim::osa_distance(typed, real)).filter(|it| *it <= allowed)
}

#[cfg(test)]
mod tests {
    use super::{NameLikeness::*, *};

    #[test]
    fn a_name_is_near_a_service_only_if_it_may_be_a_slip() {
        let services =
            [("shop", "payments"), ("data", "postgres"), ("shop", "api"), ("shop", "db")].map(
                |(namespace, name)| {
                    Service::new(ObjectName::new(namespace, name), Default::default())
                },
            );
        let misspelt = |is_elsewhere| Misspelt { edits: 1, is_elsewhere };
        for (name, wanted) in [
            ("Paymnets", Some(("payments", misspelt(false)))),
            ("postgres", Some(("postgres", OtherNamespace))),
            ("postgres.shop.svc.cluster.local", Some(("postgres", OtherNamespace))),
            ("postgres.staging", Some(("postgres", OtherNamespace))),
            ("postgre.data", Some(("postgres", misspelt(false)))),
            ("postgre", Some(("postgres", misspelt(true)))),
            ("payments.shop.svc.cluster.lcoal", Some(("payments", Exact))),
            ("payments.com", None),
            ("api.example.org", None),
            ("app", None),
            ("wpad", None),
        ] {
            let found =
                ServiceQuery::of(name, Some("shop")).and_then(|it| it.nearest(services.iter()));
            assert_eq!(found.as_ref().map(|it| (&*it.name.name, it.likeness)), wanted, "{name}");
        }
    }
}
