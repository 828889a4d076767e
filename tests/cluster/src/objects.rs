//! Small Kubernetes objects as JSON, for tests to adjust and create.

use std::net::IpAddr;

use serde_json::{Value, json};

pub fn node(name: &str, internal_ip: &str, pod_cidrs: &[&str]) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": name},
        "spec": {"podCIDRs": pod_cidrs},
        "status": {"addresses": [
            {"type": "InternalIP", "address": internal_ip},
            {"type": "Hostname", "address": name},
        ]},
    })
}

/// A namespace that enforces a Pod Security `level`, with the account that a controller would add.
pub fn namespace(name: &str, level: &str) -> [Value; 2] {
    let labels = json!({"pod-security.kubernetes.io/enforce": level});
    [
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}),
        json!({
            "apiVersion": "v1", "kind": "ServiceAccount",
            "metadata": {"namespace": name, "name": "default"},
            "automountServiceAccountToken": false,
        }),
    ]
}

pub fn pod(namespace: &str, name: &str, node: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name},
        "spec": {"nodeName": node, "containers": [{"name": "main", "image": "none"}]},
    })
}

/// The patch that a kubelet makes to a pod's status once it is running and ready.
pub fn running(addresses: &[IpAddr]) -> Value {
    json!({"status": {
        "phase": "Running",
        "podIP": addresses.first(),
        "podIPs": addresses.iter().map(|ip| json!({"ip": ip})).collect::<Vec<_>>(),
        "conditions": [{"type": "Ready", "status": "True"}],
    }})
}

/// A service whose port `http`, 80, leads to 8080. `cluster_ip` is `None` for a headless one.
pub fn service(namespace: &str, name: &str, cluster_ip: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"namespace": namespace, "name": name},
        "spec": {
            "clusterIP": cluster_ip,
            "ports": [{"name": "http", "port": 80, "targetPort": 8080}],
        },
    })
}

/// The IPv4 slice of a [`service`], under the service's name.
pub fn slice(namespace: &str, service: &str, endpoints: &[Value]) -> Value {
    json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
        "metadata": {
            "namespace": namespace, "name": service,
            "labels": {"kubernetes.io/service-name": service},
        },
        "addressType": "IPv4",
        "ports": [{"name": "http", "port": 8080, "protocol": "TCP"}],
        "endpoints": endpoints,
    })
}

/// A ready endpoint for a pod in its slice's namespace.
pub fn endpoint(pod: &str, address: IpAddr, node: &str) -> Value {
    json!({
        "addresses": [address], "conditions": {"ready": true}, "nodeName": node, "hostname": pod,
        "targetRef": {"kind": "Pod", "name": pod},
    })
}

/// Lets [`User::Limited`](crate::User) list and watch `resources`, in one namespace or in all.
pub fn grant(namespace: Option<&str>, resources: &[&str]) -> [Value; 2] {
    allow(namespace, &["list", "watch"], resources)
}

/// Like [`grant`], for any verbs.
pub fn allow(namespace: Option<&str>, verbs: &[&str], resources: &[&str]) -> [Value; 2] {
    let group = "rbac.authorization.k8s.io";
    let role = if namespace.is_some() { "Role" } else { "ClusterRole" };
    let name = [verbs, resources].concat().join("-").replace('/', "-");
    let metadata = json!({"name": name, "namespace": namespace});
    [
        json!({
            "apiVersion": format!("{group}/v1"), "kind": role, "metadata": metadata,
            "rules": [{
                "apiGroups": ["", "discovery.k8s.io"], "resources": resources,
                "verbs": verbs,
            }],
        }),
        json!({
            "apiVersion": format!("{group}/v1"), "kind": format!("{role}Binding"),
            "metadata": metadata,
            "roleRef": {"apiGroup": group, "kind": role, "name": metadata["name"]},
            "subjects": [{"apiGroup": group, "kind": "User", "name": "limited"}],
        }),
    ]
}

/// The URL path of the collection that holds `object`.
pub(crate) fn collection(object: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_lowercase();
    let version = text(&object["apiVersion"]);
    let root = if version == "v1" { "api" } else { "apis" };
    let namespace = object["metadata"]["namespace"].as_str();
    let within = namespace.map(|name| format!("/namespaces/{name}")).unwrap_or_default();
    format!("/{root}/{version}{within}/{}s", text(&object["kind"]).replace("policy", "policie"))
}
