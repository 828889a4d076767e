use tracer_model::cluster::{ClusterFact, Directory, Origin, Pod};

use crate::{TCP, UDP, cluster, facts, ip, name, node, pod};

fn holder(directory: &Directory, address: &str) -> Option<String> {
    directory.pod_at(ip(address)).map(|pod| pod.name.to_string())
}

#[test]
fn names_the_service_that_an_address_calls() {
    let directory = cluster();
    for (address, proto, expected) in [
        ("10.96.0.10:80", TCP, Some("shop/web")),
        ("[fd00:96::10]:80", TCP, Some("shop/web")),
        ("[::ffff:10.96.0.10]:80", TCP, Some("shop/web")),
        ("10.96.0.10:0", 1, Some("shop/web")),
        ("192.0.2.1:80", TCP, Some("edge/a")),
        ("192.0.2.1:443", TCP, Some("edge/b")),
        ("192.0.2.1:22", TCP, None),
        ("10.96.9.9:80", TCP, None),
    ] {
        let service = directory.service_at(address.parse().unwrap(), proto);
        assert_eq!(service.map(|it| it.name.to_string()).as_deref(), expected, "{address}");
    }
    assert_eq!(directory.service_on_node_port(30053, UDP).unwrap().name, name("kube-system/dns"));
    assert_eq!(directory.service_on_node_port(30053, TCP), None);
}

#[test]
fn a_nodes_address_is_never_a_pods() {
    let mut directory = cluster();
    assert_eq!(holder(&directory, "192.0.2.1"), None);
    assert_eq!(directory.node_at(ip("192.0.2.1")).unwrap().name, "node1");
    directory.apply(&node("node1", "192.0.2.9"));
    assert_eq!(directory.node_at(ip("192.0.2.1")), None);
    assert_eq!(directory.node_at(ip("192.0.2.9")).unwrap().name, "node1");
    directory.apply(&ClusterFact::NodeGone("node1".into()));
    assert_eq!(directory.nodes().count(), 0);
}

#[test]
fn origins_merge_and_withdraw_separately() {
    let mut directory = Directory::default();
    let api = Pod { ready: Some(false), ..pod("a/x", &["10.0.0.1"], Origin::Api) };
    let cni =
        Pod { host_interface: Some("veth1".into()), ..pod("a/x", &["10.0.0.1"], Origin::Cni) };
    directory.apply(&ClusterFact::Pod(api.clone()));
    directory.apply(&ClusterFact::Pod(cni.clone()));
    let merged = Pod { host_interface: cni.host_interface.clone(), ..api };
    assert_eq!(directory.pod_behind("veth1"), Some(&merged));
    directory.apply(&ClusterFact::PodGone(name("a/x"), Origin::Api));
    assert_eq!(directory.pod_at(ip("10.0.0.1")), Some(&cni));
    directory.apply(&ClusterFact::PodGone(name("a/x"), Origin::Cni));
    assert_eq!((directory.pod_behind("veth1"), holder(&directory, "10.0.0.1")), (None, None));
}

#[test]
fn a_reused_address_goes_to_its_latest_claimant() {
    let mut directory = Directory::default();
    let old = pod("a/old", &["10.0.0.1"], Origin::Api);
    directory.apply(&ClusterFact::Pod(old.clone()));
    directory.apply(&ClusterFact::Pod(pod("a/new", &["10.0.0.1"], Origin::Cni)));
    directory.apply(&ClusterFact::Pod(Pod { ready: Some(false), ..old }));
    assert_eq!(holder(&directory, "10.0.0.1").as_deref(), Some("a/new"));
    directory.apply(&ClusterFact::PodGone(name("a/old"), Origin::Api));
    assert_eq!(holder(&directory, "10.0.0.1").as_deref(), Some("a/new"));
}

#[test]
fn facts_survive_storage() {
    let mut facts = facts();
    facts.push(ClusterFact::ServiceGone(name("a/b"), Origin::Rules));
    let stored = serde_json::to_string(&facts).unwrap();
    assert_eq!(serde_json::from_str::<Vec<ClusterFact>>(&stored).unwrap(), facts);
}

#[test]
fn an_endpoint_names_a_pod_until_the_pod_is_known() {
    let mut directory = cluster();
    let mut service = crate::headless("data/mq", &[("0", "10.244.3.1"), ("1", "192.0.2.1")]);
    for (endpoint, pod) in service.endpoints.iter_mut().zip(["data/mq-0", "data/on-the-node"]) {
        endpoint.pod = Some(name(pod));
    }
    directory.apply(&ClusterFact::Service(service));
    assert_eq!(directory.pod_name_at(ip("10.244.3.1")), Some(&name("data/mq-0")));
    assert_eq!(directory.pod_name_at(ip("192.0.2.1")), None);
    directory.apply(&ClusterFact::Pod(pod("data/mq-0", &["10.244.3.2"], Origin::Api)));
    assert_eq!(directory.pod_name_at(ip("10.244.3.1")), None);
}
