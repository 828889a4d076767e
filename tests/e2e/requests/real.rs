//! Real servers and their own clients, in health and in trouble. A trace and a watch have to agree.

use anyhow::Result;
use serde_json::json;
use viptrace_tests::lab::Lab;
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;

use super::has_backend;
use super::programs::{Programs, SLOW};
use crate::{Test, case, lab};

pub(super) fn tests() -> Vec<Test> {
    vec![
        case!(nginx_under_load),
        case!(redis_and_postgres_under_load),
        case!(a_handshake_is_no_answer),
        case!(every_request_hangs_behind_nginx),
        case!(a_cancelled_long_poll_is_no_error),
        case!(failures_of_tls_and_the_proxy_protocol_are_named),
    ]
}

/// What a trace and a watch make of a script.
fn observe(lab: &Lab, programs: &Programs, script: &str) -> Result<[Trace; 2]> {
    let (trace, watch) = (Tracer::start(lab, "{spare} -q")?, Tracer::start(lab, "watch")?);
    programs.client(script)?;
    Ok([trace.stop()?, watch.stop()?])
}

fn nginx_under_load() -> Result<()> {
    let lab = lab(Lab::with_empty_backend)?;
    let mut programs = Programs::new(&lab)?;
    programs.start_nginx()?;
    let script = "
        h2load --h1 -n 300 -c 4 http://{spare}:8080/small
        h2load --h1 -n 300 -c 4 https://{spare}:9443/small
        for url in http://{spare}:8081 https://{spare}:9444; do
          h2load -n 300 -c 4 $url/small; h2load -n 4 -c 2 -m 2 -w 16 -W 16 $url/large
        done
        for port in 9443 9444; do get https://web:$port/small; get --tls-max 1.2 https://web:$port/large; done";
    for trace in observe(&lab, &programs, script)? {
        trace.has_no_alarm()?;
        has_backend(
            &trace,
            json!({"backend": "{spare}:8080", "requests": 300, "http": {"200": 300}}),
        )?;
        for port in [8081, 9443, 9444] {
            let backend = lab.family.expand(&format!("{{spare}}:{port}"));
            let rows = trace.has(json!({"type": "summary"}))?["backends"].as_array();
            let row = rows.into_iter().flatten().find(|it| it["backend"] == backend.as_str());
            let is_right = row.is_some_and(|it| {
                it["requests"].as_u64() >= Some(300) && it["failed_requests"] == 0
            });
            trace.check(is_right, format_args!("the requests to port {port} are miscounted"))?;
        }
    }
    Ok(())
}

fn redis_and_postgres_under_load() -> Result<()> {
    let lab = lab(Lab::with_empty_backend)?;
    let mut programs = Programs::new(&lab)?;
    programs.start_redis()?;
    programs.start_postgres()?;
    let script = "
        for options in '' '-p 6380 --tls --insecure'; do
          redis-benchmark -h {spare} $options -n 100 -c 4 -t set,get,ping
          for call in $(seq 20); do redis-cli -h {spare} $options ping; done
        done
        for mode in require disable; do
          export PGSSLMODE=$mode
          pgbench -n -h {spare} -U lab -f query -c 2 -t 50 postgres
          pgbench -n -h {spare} -U lab -f query -c 2 -t 5 --connect postgres
        done";
    for trace in observe(&lab, &programs, script)? {
        trace.has_no_alarm()?;
        for port in [5432, 6379, 6380] {
            has_backend(
                &trace,
                json!({"backend": format!("{{spare}}:{port}"), "failed_requests": 0}),
            )?;
        }
    }
    Ok(())
}

fn a_handshake_is_no_answer() -> Result<()> {
    let lab = lab(Lab::with_empty_backend)?;
    let mut programs = Programs::new(&lab)?;
    programs.start_nginx()?;
    let script = "for port in 9443 9444; do get https://web:$port/slow; get --tls-max 1.2 https://web:$port/slow; done";
    for trace in observe(&lab, &programs, script)? {
        // On a busy machine a session ticket can come late enough to pass for an answer, so the longest time is taken.
        let rows = &trace.has(json!({"type": "summary"}))?["backends"];
        let least = SLOW.as_micros() as u64 / 4 * 3;
        let is_right = (0..2).all(|row| rows[row]["response_us"]["max"].as_u64() >= Some(least));
        trace.check(is_right, "the times are not the requests'")?;
        trace.has_no_alarm()?;
    }
    Ok(())
}

fn every_request_hangs_behind_nginx() -> Result<()> {
    let lab = lab(Lab::with_empty_backend)?;
    let mut programs = Programs::new(&lab)?;
    programs.start_nginx()?;
    let script = "
        for round in 1 2 3 4 5; do
          get -m 3 http://web:8080/hang & get -m 3 https://web:9443/hang & sleep 0.3
        done; wait";
    for trace in observe(&lab, &programs, script)? {
        for port in [8080, 9443] {
            let message = format!("{{spare}}:{port} took the request and never*");
            trace.has(
                json!({"code": "request-unanswered", "severity": "error", "message": message}),
            )?;
        }
        has_backend(
            &trace,
            json!({"backend": "{spare}:8080", "requests": 5, "outcomes": {"given-up": 5}}),
        )?;
    }
    Ok(())
}

fn a_cancelled_long_poll_is_no_error() -> Result<()> {
    let lab = lab(Lab::with_empty_backend)?;
    let mut programs = Programs::new(&lab)?;
    programs.start_redis()?;
    let script = "
        redis-cli -h {spare} ping
        for worker in 1 2 3; do timeout 3 redis-cli -h {spare} blpop jobs 0 & sleep 0.3; done; wait";
    for trace in observe(&lab, &programs, script)? {
        trace.has(
            json!({"code": "request-unanswered", "severity": "warning", "message": "*long poll*"}),
        )?;
        trace.lacks(json!({"type": "finding", "severity": "error"}))?;
    }
    Ok(())
}

fn failures_of_tls_and_the_proxy_protocol_are_named() -> Result<()> {
    let lab = lab(Lab::with_empty_backend)?;
    let mut programs = Programs::new(&lab)?;
    programs.start_nginx()?;
    programs.start_redis()?;
    let script = "
        fails() { if \"$@\"; then exit 1; fi; }
        fails get https://web:8080/small
        fails curl -s https://{spare}:9443/small
        fails get https://{spare}:9444/small
        fails get --tlsv1.3 https://web:9445/small
        get --haproxy-protocol http://web:8082/small; fails get http://web:8082/small
        redis-cli -h {spare} -p 6380 --tls --insecure ping; redis-cli -h {spare} -p 6380 ping || true";
    let findings = [
        ("tls-error", "error", "*speaks TLS to {spare}:8080, which speaks plain text"),
        ("tls-error", "error", "*{spare}:9443*the client sent alert 48 (unknown_ca)"),
        ("tls-error", "warning", "*{spare}:9444*lacks the name*"),
        ("tls-error", "error", "*{spare}:9445*the server sent alert 70 (protocol_version)"),
        ("connection-closed", "error", "{spare}:8082 wants a PROXY protocol header*"),
        ("tls-error", "error", "*speaks plain text to {spare}:6380, which speaks TLS"),
    ];
    for trace in observe(&lab, &programs, script)? {
        for (code, severity, message) in findings {
            trace.has(json!({"code": code, "severity": severity, "message": message}))?;
        }
        trace.check(trace.alarms().len() == findings.len(), "there are other findings too")?;
    }
    Ok(())
}
