use tracer_model::cluster::{Directory, ObjectName};

use super::*;

const POLICY: &str = "\
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: web
spec:
  podSelector:
    matchLabels:
      app: web
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: cart}
      ports:
        - port: 80
";

const WORKLOAD: &str = "\
kind: Deployment
apiVersion: apps/v1
metadata: {name: web, creationTimestamp: null}
spec:
  template:
    metadata:
      labels: &labels {app: web, country: no}
    spec:
      containers:
        - name: main
          ports:
";

fn read(bytes: impl AsRef<[u8]>) -> Result<Directory, String> {
    let (mut manifests, mut directory) = (Manifests::new("shop"), Directory::default());
    manifests.add("app.yaml", bytes.as_ref()).map_err(|it| it.to_string())?;
    manifests.lay_over(&mut directory, true);
    Ok(directory)
}

fn facts(bytes: impl AsRef<[u8]>) -> String {
    format!("{:?}", Vec::from_iter(read(bytes).unwrap().facts()))
}

#[test]
fn files_mean_the_same_however_they_are_saved() {
    let plain = format!("{WORKLOAD}---\n{POLICY}");
    let wanted = facts(&plain);
    let directory = read(&plain).unwrap();
    let labels = directory.pod(&ObjectName::new("shop", "web")).unwrap().labels.clone().unwrap();
    assert_eq!(labels["country"], "no");
    assert_eq!(directory.namespace("shop").unwrap().set.policies.len(), 1);

    let indented = |text: &str| format!("- {}\n", text.trim_end().replace('\n', "\n  "));
    let items = indented(WORKLOAD) + &indented(POLICY);
    let json = |text| document::parse(text).unwrap()[0].value.to_json();
    let mut bare = json(POLICY);
    bare.as_object_mut().unwrap().retain(|key, _| key != "kind" && key != "apiVersion");
    let typed = serde_json::json!({"kind": "NetworkPolicyList", "apiVersion": "networking.k8s.io/v1", "items": [bare]});
    let others = "apiVersion: example.org/v1\nkind: Service\nmetadata: {name: x}\nspec: [1]\n---\nreplicas: 3\n";
    let utf16 = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for variant in [
        plain.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{plain}").into(),
        utf16,
        format!("---\n# Source: chart\n---\n{plain}---\n---\n").into(),
        format!("apiVersion: v1\nitems:\n{items}kind: List\n").into(),
        items.clone().into(),
        format!("{plain}---\n{others}").into(),
        format!("{POLICY}---\n{plain}").into(),
        format!("{:#}", serde_json::json!([json(WORKLOAD), typed])).replace("  ", "\t").into(),
    ] {
        assert_eq!(facts(&variant), wanted, "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn a_mistake_gets_its_file_and_line() {
    for (from, to, line, cause) in [
        ("      app: web", "\tapp: web", 8, "tab"),
        ("{app: cart}", "{app: cart", 13, ""),
        ("matchLabels: {app", "matchLabel: {app", 12, "unknown field `matchLabel`"),
        ("  ingress:", "ingress:", 9, "unknown field `ingress`"),
        ("port: 80", "port: 80000", 14, "from 1 to 65535"),
        ("port: 80", "protocol: tcp", 14, "unknown variant `tcp`"),
        ("app: web", "app: 1", 8, "expected a string"),
        ("app: web", "app: {{ .Values.app }}", 8, "render it first"),
        ("  name: web\n", "  labels: {}\n", 1, "no metadata.name"),
        ("kind: NetworkPolicy\n", "", 1, "no kind"),
        (
            "- podSelector:\n            matchLabels: {app: cart}",
            "- podSelector:",
            11,
            "a peer needs",
        ),
        (
            "- podSelector:\n            matchLabels: {app: cart}",
            "- ipBlock: {cidr: 10.0.0.1}",
            11,
            "cidr",
        ),
    ] {
        // The lines count on from one document to the next.
        let error =
            read(format!("a: b\n---\n{}", POLICY.replace(from, to))).err().unwrap_or_default();
        let place = format!("app.yaml:{}: ", line + 2);
        assert!(error.starts_with(&place) && error.contains(cause), "{to}: {error}");
    }
    let service = "kind: Service\nmetadata: {name: web}\nspec:\n  ports:\n  - port: 80\n    targetport: 8080\n";
    assert!(
        read(service).is_err_and(|it| it.starts_with("app.yaml:6: ") && it.contains("targetPort"))
    );
}

#[test]
fn a_template_changes_the_labels_of_running_pods_and_not_their_addresses() {
    let name = ObjectName::new("shop", "web-7d4b9c8f6d-x2k9p");
    let addresses = vec![[10, 0, 0, 7].into()];
    let running =
        Pod { addresses: addresses.clone(), ..Pod::new(name.clone(), Default::default()) };
    let (mut manifests, mut directory) = (Manifests::new("shop"), Directory::default());
    directory.apply(&tracer_model::cluster::ClusterFact::Pod(running));
    manifests.add("-", WORKLOAD.as_bytes()).unwrap();
    manifests.lay_over(&mut directory, false);
    let [pod] = Vec::from_iter(directory.pods())[..] else { panic!("not one pod") };
    assert_eq!((&pod.name, &pod.addresses), (&name, &addresses));
    assert_eq!(pod.labels.as_ref().unwrap()["app"], "web");
    assert!(directory.cluster_policies().is_none(), "policies that were not read count as none");
}
