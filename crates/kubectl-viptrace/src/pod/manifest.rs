//! The pod that traces one node.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use crate::args::PodArgs;

pub(super) const CONTAINER: &str = "viptrace";
pub(super) const LABEL: (&str, &str) = ("app.kubernetes.io/managed-by", "kubectl-viptrace");
/// How long a pod outlives its client's last heartbeat.
pub(super) const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(30);
/// A node is not ready when its network is broken, which is a reason to trace it.
const NOT_READY: &str = "node.kubernetes.io/not-ready";
const MEMORY_PRESSURE: &str = "node.kubernetes.io/memory-pressure";

pub(crate) fn is_tolerated(key: &str, tolerated: &[String]) -> bool {
    key == NOT_READY || tolerated.iter().any(|given| given == key)
}

/// `arguments` are only noted, for whoever audits the pod.
pub(crate) fn manifest(
    args: &PodArgs,
    duration: Duration,
    namespace: &str,
    node: &str,
    arguments: &[String],
) -> Result<Pod> {
    let start = args.start_timeout.as_secs().saturating_add(HEARTBEAT_TIMEOUT.as_secs());
    // The kubelet's own limit also ends a pod that never starts.
    let deadline = duration.as_secs().saturating_add(start.saturating_mul(2)).min(i32::MAX as u64);
    let keys = args.tolerate.iter().map(String::as_str).chain([NOT_READY]);
    let mut tolerations: Vec<_> =
        keys.map(|key| json!({"key": key, "operator": "Exists", "effect": "NoExecute"})).collect();
    // A kubelet that is short of memory refuses a pod that asks for none, unless it has this.
    tolerations.push(json!({"key": MEMORY_PRESSURE, "operator": "Exists", "effect": "NoSchedule"}));
    let host: String = node.chars().take_while(|&it| it != '.').take(40).collect();
    Ok(serde_json::from_value(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            // Named here, so that it can be deleted even if the answer to its creation is lost.
            "name": format!("viptrace-{host}-{:08x}", getrandom::u32()?),
            "namespace": namespace,
            "labels": {LABEL.0: LABEL.1, "app.kubernetes.io/name": "viptrace"},
            "annotations": {"viptrace/arguments": arguments.join(" ")},
        },
        "spec": {
            "nodeName": node,
            "hostNetwork": true,
            // Pods' namespaces and the owners of sockets are found through the node's processes.
            "hostPID": true,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": deadline,
            "terminationGracePeriodSeconds": 10,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "tolerations": tolerations,
            "containers": [{
                "name": CONTAINER,
                "image": args.image,
                "imagePullPolicy": "IfNotPresent",
                "command": ["sh", "-c", include_str!("keep.sh"), "keep", start.to_string(), HEARTBEAT_TIMEOUT.as_secs().to_string()],
                "workingDir": "/run/viptrace",
                "env": [{"name": "NODE_NAME", "value": node}],
                "securityContext": {"privileged": true, "runAsUser": 0, "readOnlyRootFilesystem": true},
                "volumeMounts": [
                    {"name": "work", "mountPath": "/run/viptrace"},
                    // It says which pod is behind each veth.
                    {"name": "cni", "mountPath": "/var/lib/cni", "readOnly": true},
                ],
            }],
            "volumes": [
                {"name": "work", "emptyDir": {"medium": "Memory"}},
                {"name": "cni", "hostPath": {"path": "/var/lib/cni"}},
            ],
        },
    }))?)
}
