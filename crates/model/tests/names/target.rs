use tracer_model::cluster::Target;

fn shown(text: &str, namespace: Option<&str>) -> String {
    match Target::parse_list(text, namespace) {
        Ok(targets) => targets.iter().map(Target::to_string).collect::<Vec<_>>().join(" "),
        Err(error) => error.to_string(),
    }
}

const ACCEPTED: &[(&str, &str)] = &[
    ("10.96.0.1", "10.96.0.1"),
    (" 10.96.0.1:80 ", "10.96.0.1:80"),
    ("FD00::1", "fd00::1"),
    ("::1", "::1"),
    ("[fd00::1]", "fd00::1"),
    ("[fd00::1]:443", "[fd00::1]:443"),
    ("::ffff:10.0.0.1", "10.0.0.1"),
    ("[::ffff:10.0.0.1]:80", "10.0.0.1:80"),
    ("64:ff9b::10.0.0.1", "64:ff9b::a00:1"),
    ("10.244.1.7/24", "10.244.1.0/24"),
    ("0.0.0.0/0", "0.0.0.0/0"),
    ("fd00::5/64", "fd00::/64"),
    ("::ffff:10.1.2.3/104", "10.0.0.0/8"),
    ("http://10.96.0.1:8080/a/b?c", "10.96.0.1:8080"),
    ("https://[fd00::1]/", "fd00::1"),
    ("pod/web-0", "pod/web-0"),
    ("PO/Web-0", "pod/web-0"),
    ("pods/etcd-node1.example.com", "pod/etcd-node1.example.com"),
    ("pod/etcd-10.0.0.1", "pod/etcd-10.0.0.1"),
    ("pod/shop/web-0:8080", "pod/shop/web-0:8080"),
    ("Service/web", "svc/web"),
    ("svc/shop/web:http", "svc/shop/web:http"),
    ("svc/web.shop", "svc/shop/web"),
    ("svc / web", "svc/web"),
    ("svc web : 80", "svc/web:80"),
    ("web", "web"),
    ("\"shop/web:http\"", "shop/web:http"),
    ("2024/web", "2024/web"),
    ("web.shop", "svc/shop/web"),
    ("web.shop.svc", "svc/shop/web"),
    ("metastore.data.svc.cluster.local:9083", "svc/data/metastore:9083"),
    ("web.shop.svc.k8s.example.org.", "svc/shop/web"),
    ("web.svc.svc.cluster.local", "svc/svc/web"),
    ("postgres://me:secret@db.data:5432/app", "svc/data/db:5432"),
    ("jdbc:postgresql://db.data:5432/app", "svc/data/db:5432"),
    ("db-0.db.data", "db-0.db.data.svc"),
    ("db-0.db.data.svc.cluster.local:sql", "db-0.db.data.svc:sql"),
    ("_http._tcp.web.shop.svc.cluster.local", "svc/shop/web:http"),
    ("10-244-1-3.shop.pod.cluster.local:80", "10.244.1.3:80"),
    ("svc/a, pod/b,,10.0.0.1 svc/a,", "svc/a pod/b 10.0.0.1"),
    ("fd00:: ::1 http://web/ api", "fd00:: ::1 web api"),
];

#[test]
fn takes_what_people_type_and_shows_it_in_a_form_it_takes() {
    for (text, expected) in ACCEPTED {
        assert_eq!(shown(text, None), *expected, "{text}");
        assert_eq!(Target::parse_list(expected, None), Target::parse_list(text, None), "{text}");
    }
}

#[test]
fn the_namespace_flag_fills_only_what_is_missing() {
    let text = "web svc/a pod/b blog/c d.blog 10.0.0.1";
    let expected = "shop/web svc/shop/a pod/shop/b blog/c svc/blog/d 10.0.0.1";
    assert_eq!(shown(text, Some(" Shop ")), expected);
    assert!(shown("web", Some("a/b")).contains("check -n"));
}

#[test]
fn says_what_is_wrong() {
    for (text, expected) in [
        ("10.96.0.300", "\"300\" is not a number from 0 to 255"),
        ("10.96.0.010", "leading zeros"),
        ("10.96.0.1O", "\"1o\" is not a number"),
        ("10.96.x.x", "\"x\" is not a number"),
        ("10.96..1", "\"\" is not a number"),
        ("10.96.0", "this has 3"),
        ("10.96.0.1.5", "this has 5"),
        ("10.96.0.1:99999", "from 1 to 65535"),
        ("10.96.0.1:0", "from 1 to 65535"),
        ("10.96.0.1:+80", "from 1 to 65535"),
        ("10.96.0.1:http", "from 1 to 65535"),
        ("10.96.0.1:", "from 1 to 65535"),
        ("10.0.0.0/33", "from 0 to 32"),
        ("10.0.0.0/", "from 0 to 32"),
        ("fd00::/129", "from 0 to 128"),
        ("10.0.0.0/8:80", "--port"),
        ("fd00:::1", "IPv6"),
        ("[fd00::1", "IPv6"),
        ("fe80::1%eth0", "--interface"),
        ("8080", "--port"),
        (":8080", "--port"),
        (" , ", "names nothing"),
        ("svc/", "names nothing"),
        ("svc/web:70000", "from 1 to 65535"),
        ("svc/we_b", "not a Kubernetes name"),
        ("pod/wéb", "not a Kubernetes name"),
        ("node/worker-1", "give its address"),
        ("a/b/c", "too many slashes"),
        ("www.shop.example.com", "outside the cluster"),
    ] {
        let error = Target::parse_list(text, None).expect_err(text).to_string();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn whatever_parses_after_a_slip_parses_back() {
    for (text, _) in ACCEPTED {
        for at in 0..text.len() {
            for slip in ["", ".", ":", "/", " ", "[", "é", "-"] {
                let text = format!("{}{slip}{}", &text[..at], &text[at + 1..]);
                for target in Target::parse_list(&text, None).unwrap_or_default() {
                    let again = Target::parse_list(&target.to_string(), None);
                    assert_eq!(again, Ok(vec![target]), "{text}");
                }
            }
        }
    }
}
