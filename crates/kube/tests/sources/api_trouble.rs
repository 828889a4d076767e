//! An API server that dies, hangs or refuses.

use anyhow::Result;
use tracer_model::cluster::Unresolved;
use viptrace_cluster_lab::{
    User,
    objects::{grant, pod},
    wait_for,
};

use crate::{
    api::{as_user, small_cluster},
    offline::from_rules,
    tracer::{Tracer, ip, shop},
};

fn assert_one_notice(tracer: &Tracer, expected: &str) -> Result<()> {
    assert_notices(tracer, &[expected])
}

/// In any order.
fn assert_notices(tracer: &Tracer, expected: &[&str]) -> Result<()> {
    tracer.until("the notices", |seen| seen.notices().len() >= expected.len())?;
    let seen = tracer.seen();
    let notices = seen.notices();
    let has_all = expected.iter().all(|text| notices.iter().any(|line| line.contains(text)));
    assert!(has_all && notices.len() == expected.len(), "{notices:?}");
    Ok(())
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn a_server_that_dies_or_hangs_loses_nothing() -> Result<()> {
    let mut api = small_cluster()?;
    let tracer = Tracer::without_rules(as_user(&api, User::Admin, "shop", "pod/web-a")?)?;
    assert_eq!(tracer.resolve()?, ["10.244.2.2"]);
    tracer.until("the nodes", |seen| seen.directory.nodes().count() == 2)?;

    api.kill_api_server();
    tracer.ask("10.96.0.10:80");
    assert_one_notice(&tracer, "is not answering")?;
    assert_eq!(tracer.seen().pod_at("10.244.2.2").as_deref(), Some("shop/web-a"));
    assert_eq!(tracer.seen().directory.nodes().count(), 2);

    api.start_api_server()?;
    api.delete(&pod("shop", "web-a", "node2"))?;
    api.create_pod("shop", "web-a", "node2", &[ip("10.244.2.9")])?;
    tracer.until_selecting(&["10.244.2.9"])?;
    tracer.until("the lookup to resume", |seen| seen.directory.service(&shop("web")).is_some())?;
    assert_one_notice(&tracer, "is not answering")?;

    api.freeze_api_server(true)?;
    let start = |targets| {
        let tracer = Tracer::start(as_user(&api, User::Admin, "default", targets)?)?;
        tracer.cluster.offer_services(vec![from_rules("web", "10.96.0.10", None)]);
        anyhow::Ok(tracer)
    };
    let (known, unknown) = (start("svc/web")?, start("pod/web-a")?);
    assert_eq!(known.resolve()?, ["10.96.0.10 80"]);
    assert!(matches!(unknown.resolve(), Err(Unresolved::Unanswered { .. })));
    assert_one_notice(&known, "slow")?;
    api.freeze_api_server(false)?;
    known.until("the nodes", |seen| seen.directory.nodes().count() == 2)
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn a_refusal_costs_only_what_is_refused() -> Result<()> {
    let api = small_cluster()?;
    let stranger = Tracer::start(as_user(&api, User::Unknown, "shop", "svc/web")?)?;
    stranger.cluster.offer_services(vec![from_rules("web", "10.96.0.10", None)]);
    assert_eq!(stranger.resolve()?, ["10.96.0.10 80"]);
    assert_one_notice(&stranger, "401")?;

    api.create(&grant(Some("shop"), &["pods", "services"]))?;
    // A grant takes a moment to come into force.
    let may_list = ["auth", "can-i", "--as=limited", "-n=shop", "list", "pods"];
    wait_for("the grant", || Ok(api.kubectl(&may_list).ok()))?;
    let tenant = Tracer::without_rules(as_user(&api, User::Limited, "shop", "svc/web")?)?;
    assert_eq!(tenant.resolve()?, ["10.96.0.10 80"]);
    tenant.ask("10.244.2.2:8080");
    tenant.until_named("10.244.2.2", Some("shop/web-a"))?;
    assert_notices(&tenant, &["names may be missing", "policies may go unchecked"])?;
    assert_eq!(tenant.seen().directory.nodes().count(), 0);

    api.create(&grant(None, &["pods", "services", "nodes", "endpointslices"]))?;
    wait_for("the grant", || {
        Ok(api.kubectl(&["auth", "can-i", "--as=limited", "list", "nodes"]).ok())
    })?;
    let reader = Tracer::without_rules(as_user(&api, User::Limited, "default", "svc/web")?)?;
    reader.resolve()?;
    reader.until_named("10.244.2.2", Some("shop/web-a"))?;
    reader.until("the nodes", |seen| seen.directory.nodes().count() == 2)?;
    assert_one_notice(&reader, "policies may go unchecked")
}
