//! `why --objects` with no cluster, as CI runs it.

use std::{
    fs,
    io::Write,
    process::{Command, Stdio},
};

use serde_json::Value;

const SHOP: &str = "
apiVersion: apps/v1
kind: Deployment
metadata: {name: cart}
spec:
  template:
    metadata: {labels: {app: cart}}
    spec: {containers: [{name: main}]}
---
apiVersion: v1
kind: List
items:
- apiVersion: apps/v1
  kind: StatefulSet
  metadata: {name: db}
  spec:
    replicas: 1
    template:
      metadata: {labels: {app: db}}
      spec: {containers: [{name: main, ports: [{name: sql, containerPort: 5432}]}]}
- apiVersion: v1
  kind: Service
  metadata: {name: db}
  spec: {selector: {app: db}, ports: [{port: 5000, targetPort: sql}]}
- {apiVersion: example.org/v1, kind: Widget, metadata: {name: unknown}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: to-db}
spec:
  podSelector: {matchLabels: {app: db}}
  ingress:
  - from: [{podSelector: {matchLabels: {app: cart}}}]
    ports: [{port: 5432}]
";

/// The exit status, standard output and standard error.
fn run(arguments: &str, input: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_viptrace"));
    command.arg("why").args(arguments.split(' ')).arg("--no-cluster");
    let pipes = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = pipes.spawn().expect("viptrace starts");
    // It may refuse the input before it has read all of it.
    let _ = child.stdin.take().expect("a pipe").write_all(input.as_bytes());
    let output = child.wait_with_output().expect("viptrace ends");
    let [out, errors] =
        [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    (output.status.code().expect("an exit status"), out, errors)
}

fn ask(question: &str, manifests: &str) -> (i32, Vec<Value>) {
    let (status, out, errors) = run(&format!("{question} --objects - -o json"), manifests);
    assert_eq!(errors, "", "{question}");
    (status, out.lines().map(|it| serde_json::from_str(it).expect("JSON")).collect())
}

#[test]
fn sound_manifests_allow_the_call_however_it_is_asked() {
    for question in [
        "deploy/cart svc/db",
        "cart db:5000",
        "deploy/cart sts/db:sql -n shop",
        "deploy/cart db.default.svc.cluster.local",
        "cart pod/db-0",
    ] {
        let (status, records) = ask(question, SHOP);
        assert_eq!(
            (status, records.len(), &records[0]["policy"]),
            (0, 1, &"allowed".into()),
            "{question}"
        );
    }
}

#[test]
fn each_slip_is_named() {
    for (right, wrong, question, status, told) in [
        (
            "selector: {app: db}",
            "selector: {app: bd}",
            "svc/db",
            3,
            "it wants app=bd, and that pod has app=db",
        ),
        ("targetPort: sql", "targetPort: psql", "svc/db", 3, "targetPort psql"),
        ("spec: {selector:", "spec: {clusterIP: None, selector:", "svc/db:5000", 3, "is headless"),
        ("replicas: 1", "replicas: 0", "svc/db", 3, "replicas: 0"),
        (
            "port: 5000,",
            "port: 5000, protocol: UDP,",
            "svc/db:5000/tcp",
            3,
            "protocol UDP, and the call is TCP",
        ),
        (
            "ports: [{port: 5432}]",
            "ports: [{port: 5000}]",
            "svc/db",
            3,
            "it allows tcp 5000, and the pod is called on tcp 5432",
        ),
        ("matchLabels: {app: cart}", "matchLabels: {app: kart}", "svc/db", 3, "it wants app=kart"),
        (
            "{name: cart}",
            "{name: cart, namespace: web}",
            "svc/db",
            3,
            "only pods of namespace default",
        ),
        (
            "example.org/v1, kind: Widget",
            "cilium.io/v2, kind: CiliumNetworkPolicy",
            "svc/db",
            4,
            "CiliumNetworkPolicy default/unknown",
        ),
    ] {
        let (actual, records) =
            ask(&format!("deploy/cart {question}"), &SHOP.replace(right, wrong));
        let text = Value::from(records).to_string();
        assert!(actual == status && text.contains(told), "{wrong}: {actual} {text}");
    }
}

#[test]
fn the_printed_policy_allows_that_call_and_no_other() {
    let denying = "---\n{kind: NetworkPolicy, metadata: {name: none}, spec: {podSelector: {}, policyTypes: [Ingress, Egress]}}\n---\n";
    let closed = SHOP.replace("app: cart}}}]", "app: admin}}}]") + denying;
    let (status, records) = ask("deploy/cart svc/db", &closed);
    let opened = closed + records[0]["manifest"].as_str().expect("a manifest");
    let statuses = [
        "deploy/cart svc/db",
        "deploy/cart sts/db:22",
        "sts/db deploy/cart:5432",
        "203.0.113.9 sts/db",
    ]
    .map(|it| ask(it, &opened).0);
    assert_eq!((status, statuses), (3, [0, 3, 3, 3]), "{opened}");
}

#[test]
fn a_folder_is_read_and_a_mistake_in_it_has_its_file_and_line() {
    let folder = tempfile::tempdir().expect("a folder");
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).expect("a file");
    let question = format!("deploy/cart svc/db --objects {}", folder.path().display());
    write("README.md", "not: [yaml");
    assert!(matches!(run(&question, ""), (2, _, errors) if errors.contains("has no .yaml")));
    write("shop.yml", &SHOP.replace('\n', "\r\n"));
    assert_eq!(run(&question, "").0, 0);
    write("broken.yaml", "kind: Service\nmetadata:\n  name: a\n labels: {}\n");
    let (status, out, errors) = run(&question, "");
    assert!(status == 2 && out.is_empty() && errors.contains("broken.yaml:4:"), "{errors}");
}

#[test]
fn input_that_is_empty_or_too_large_is_refused() {
    for (input, told) in
        [(String::new(), "no Kubernetes object"), ("#".repeat(33 << 20), "up to 32 MiB")]
    {
        let (status, _, errors) = run("cart db --objects -", &input);
        assert!(status == 2 && errors.contains(told), "{errors}");
    }
}

#[test]
fn what_controllers_add_is_known() {
    let job = SHOP
        .replace("kind: Deployment", "kind: Job")
        .replace("matchLabels: {app: cart}", "matchLabels: {job-name: cart}");
    let second = SHOP
        .replace("replicas: 1", "replicas: 2")
        .replace("selector: {app: db}", "selector: {statefulset.kubernetes.io/pod-name: db-1}");
    let by_hand = SHOP.replace("selector: {app: db}, ", "")
        + "---\n{kind: Endpoints, metadata: {name: db}, subsets: [{addresses: [{ip: 192.0.2.7}], ports: [{port: 5432}]}]}";
    for (question, manifests) in
        [("job/cart svc/db", job), ("cart svc/db", second), ("cart svc/db", by_hand)]
    {
        assert_eq!(ask(question, &manifests).0, 0, "{manifests}");
    }
}

#[test]
fn a_manifest_that_would_not_do_what_it_seems_to_is_refused() {
    for (right, wrong, told) in [
        (
            "kind: NetworkPolicy",
            "kind: Networkpolicy",
            "input:28: there is no kind Networkpolicy; write NetworkPolicy",
        ),
        (
            "spec:\n  template:",
            "spec:\n  selector: {matchLabels: {app: kart}}\n  template:",
            "input:6: spec.selector wants app: \"kart\"",
        ),
    ] {
        let (status, _, errors) = run("cart db --objects -", &SHOP.replace(right, wrong));
        assert!(status == 2 && errors.contains(told), "{errors}");
    }
}

#[test]
fn an_egress_policy_with_no_rule_for_dns_is_a_warning() {
    let with_rules = |rules: &str| {
        format!(
            "{SHOP}---\n{{kind: NetworkPolicy, metadata: {{name: out}}, spec: {{podSelector: {{matchLabels: {{app: cart}}}}, egress: [{rules}]}}}}"
        )
    };
    let own = "{to: [{podSelector: {}}]}";
    let cache = "{to: [{ipBlock: {cidr: 169.254.20.10/32}}], ports: [{port: 53, protocol: UDP}]}";
    for (rules, to, warnings) in [
        (own.to_owned(), "svc/db", 1),
        (own.to_owned(), "sts/db", 0),
        (format!("{own}, {cache}"), "svc/db", 0),
    ] {
        let (status, records) = ask(&format!("cart {to}"), &with_rules(&rules));
        let about_dns = records.iter().filter(|it| {
            it["severity"] == "warning" && it["message"].to_string().contains("udp 53")
        });
        assert_eq!((status, about_dns.count()), (0, warnings), "{rules} {to}");
    }
}
