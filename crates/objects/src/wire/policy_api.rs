//! Where the API server has each kind of policy.

use tracer_model::cluster::PolicyKind::{self, *};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PolicyApi {
    pub kind: PolicyKind,
    pub group: &'static str,
    pub version: &'static str,
    /// An object's `kind`, and the resource's name in a URL and in RBAC.
    pub name: &'static str,
    pub plural: &'static str,
}

const fn api(
    kind: PolicyKind,
    (group, version): (&'static str, &'static str),
    name: &'static str,
    plural: &'static str,
) -> PolicyApi {
    PolicyApi { kind, group, version, name, plural }
}

const ADMIN: &str = "policy.networking.k8s.io";
const CALICO_CRD: (&str, &str) = ("crd.projectcalico.org", "v1");
const CALICO: (&str, &str) = ("projectcalico.org", "v3");
const CILIUM: (&str, &str) = ("cilium.io", "v2");
const ANTREA: (&str, &str) = ("crd.antrea.io", "v1beta1");

/// Where a kind is in two groups, both serve the same objects, and the first is preferred.
#[rustfmt::skip]
pub const POLICY_APIS: [PolicyApi; 13] = [
    api(NetworkPolicy, ("networking.k8s.io", "v1"), "NetworkPolicy", "networkpolicies"),
    api(AdminNetworkPolicy, (ADMIN, "v1alpha1"), "AdminNetworkPolicy", "adminnetworkpolicies"),
    api(BaselineAdminNetworkPolicy, (ADMIN, "v1alpha1"), "BaselineAdminNetworkPolicy", "baselineadminnetworkpolicies"),
    api(ClusterNetworkPolicy, (ADMIN, "v1alpha2"), "ClusterNetworkPolicy", "clusternetworkpolicies"),
    api(Calico, CALICO_CRD, "NetworkPolicy", "networkpolicies"),
    api(CalicoGlobal, CALICO_CRD, "GlobalNetworkPolicy", "globalnetworkpolicies"),
    api(Calico, CALICO, "NetworkPolicy", "networkpolicies"),
    api(CalicoGlobal, CALICO, "GlobalNetworkPolicy", "globalnetworkpolicies"),
    api(Cilium, CILIUM, "CiliumNetworkPolicy", "ciliumnetworkpolicies"),
    api(CiliumClusterwide, CILIUM, "CiliumClusterwideNetworkPolicy", "ciliumclusterwidenetworkpolicies"),
    api(Antrea, ANTREA, "NetworkPolicy", "networkpolicies"),
    api(AntreaCluster, ANTREA, "ClusterNetworkPolicy", "clusternetworkpolicies"),
    api(OvnEgressFirewall, ("k8s.ovn.org", "v1"), "EgressFirewall", "egressfirewalls"),
];
