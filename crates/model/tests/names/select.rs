use tracer_model::cluster::{Directory, Selector, Target};

use crate::cluster;

fn selected(directory: &Directory, text: &str) -> String {
    let show = |Selector { net, port, proto }: &Selector| {
        let net = net.map_or("node".into(), |net| net.to_string());
        let port = port.map(|port| format!(":{port}")).unwrap_or_default();
        format!("{net}{port}{}", proto.map(|proto| format!("#{proto}")).unwrap_or_default())
    };
    match directory.select(&Target::parse_list(text, None).expect(text)[0]) {
        Ok(selectors) => selectors.iter().map(show).collect::<Vec<_>>().join(" "),
        Err(error) => error.to_string(),
    }
}

#[test]
fn selects_all_that_a_name_means() {
    let directory = cluster();
    for (text, expected) in [
        ("10.0.0.1:80", "10.0.0.1/32:80"),
        ("10.0.0.1/8", "10.0.0.0/8"),
        ("svc/shop/web", "10.96.0.10/32:80#6 fd00:96::10/128:80#6"),
        ("shop/web", "10.96.0.10/32:80#6 fd00:96::10/128:80#6"),
        ("pod/web", "10.244.1.4/32"),
        ("dns", "node:30053#17 10.96.0.53/32:53#6 10.96.0.53/32:53#17"),
        ("dns:dns-tcp", "10.96.0.53/32:53#6"),
        ("dns:30053", "node:30053#17 10.96.0.53/32:53#17"),
        ("cart-5544f-x7k2p:81", "10.244.1.3/32:81 fd00:1::3/128:81"),
        ("svc/db", "10.244.1.7/32 10.244.2.7/32"),
        ("svc/db:sql", "10.244.1.7/32:15432#6 10.244.2.7/32:15432#6"),
        ("db-1.db.data:9", "10.244.2.7/32:9"),
        ("10-244-1-7.db.data.svc", "10.244.1.7/32"),
        ("svc/agents", "192.0.2.1/32:15432#6"),
        ("pod/etcd:2379", "192.0.2.1/32:2379"),
    ] {
        assert_eq!(selected(&directory, text), expected, "{text}");
    }
}

#[test]
fn explains_a_name_that_selects_nothing() {
    let directory = cluster();
    for (text, expected) in [
        ("svc/web", "ambiguous: choose one of svc/blog/web, svc/shop/web"),
        ("svc/shop/wbe", "did you mean svc/shop/web or svc/blog/web or pod/shop/web?"),
        ("svc/default/dns", "did you mean svc/kube-system/dns?"),
        ("pod/dns", "did you mean svc/kube-system/dns?"),
        ("pod/cart", "did you mean pod/shop/cart-5544f-x7k2p?"),
        ("pod/cart-5544f-aaaaa", "did you mean pod/shop/cart-5544f-x7k2p?"),
        ("db-2.db.data", "did you mean db-0.db.data.svc or db-1.db.data.svc?"),
        ("svc/nothing-like-it", "check the name and its namespace"),
        ("svc/shop/web:81", "has no port 81: it has 80 (http)"),
        ("pod/web:http", "give the port as a number"),
        ("pod/pending", "has not started"),
        ("pod/etcd", "add a port"),
        ("svc/idle", "has no endpoints"),
        ("svc/alias", "ExternalName"),
    ] {
        let error = selected(&directory, text);
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn the_preferred_namespace_settles_a_tie_and_hides_nothing() {
    let mut directory = cluster();
    directory.prefer_namespace("blog");
    assert_eq!(selected(&directory, "svc/web"), "10.96.0.20/32:80#6");
    assert_eq!(selected(&directory, "pod/web"), "10.244.1.4/32");
}
