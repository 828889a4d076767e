//! Requests: how each one ends, what its first bytes show, and who sent it.

mod counted;
mod programs;
mod real;

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use viptrace_tests::capture::Folder;
use viptrace_tests::environment::Environment;
use viptrace_tests::lab::{Lab, Role};
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::{Client, Server, echo_after};

use crate::{Test, case, lab, trace};

pub(crate) fn tests() -> Vec<Test> {
    let own = vec![
        case!(no_length_excuses_a_hang),
        case!(an_idle_connection_is_closed_as_it_is_reused, Closing::FinFirst),
        case!(an_idle_connection_is_closed_as_it_is_reused, Closing::FinCrossing),
        case!(an_idle_connection_is_closed_as_it_is_reused, Closing::Reset),
        case!(a_server_that_exits_has_no_idle_timeout),
        case!(a_greeting_that_does_not_come_is_a_failure),
        case!(clients_that_leave_alike_while_others_are_answered_get_a_warning),
        case!(requests_that_still_wait_are_pointed_out),
        case!(a_server_that_stops_reading_is_named_while_its_clients_wait),
        case!(a_server_that_reads_late_has_not_failed),
        case!(a_one_way_message_may_stay_unread),
        case!(no_payload_reaches_a_capture).also(&[Environment::Linux5_10]),
        case!(a_sidecars_call_is_the_applications),
        case!(the_slowest_requests_are_listed),
    ];
    [own, counted::tests(), real::tests()].into_iter().flatten().collect()
}

/// A lab whose service has one backend, `{spare}:8443`, which gives each connection to `handler`.
fn served_by(handler: fn(TcpStream) -> io::Result<()>) -> Result<Lab> {
    let lab = lab(Lab::with_empty_backend)?;
    lab.keep(Server::tcp(lab.host(Role::Spare), "{any}:8443", handler)?);
    Ok(lab)
}

fn has_backend(trace: &Trace, row: Value) -> Result<()> {
    trace.has(json!({"type": "summary", "backends": [row]})).map(drop)
}

fn echo_once(stream: &mut TcpStream) -> io::Result<()> {
    let mut request = [0; 1024];
    let length = stream.read(&mut request)?;
    stream.write_all(&request[..length])
}

fn no_length_excuses_a_hang() -> Result<()> {
    const SIZES: std::ops::Range<usize> = 7..87;
    let lab =
        served_by(|mut stream| echo_once(&mut stream).and_then(|()| Server::collect(stream)))?;
    let trace = trace(&lab, "{shop}", |lab| {
        let hang = |bytes| {
            let mut connection = lab.client().connect("{shop}:443")?;
            connection.exchange(14).and_then(|()| connection.send(bytes)).map(|()| connection)
        };
        let waiting = SIZES.map(hang).collect::<Result<Vec<_>>>()?;
        thread::sleep(Duration::from_millis(2200));
        waiting.into_iter().try_for_each(|it| it.close())
    })?;
    let count = SIZES.len();
    trace.has(
        json!({"type": "summary", "findings": [{"code": "request-unanswered", "flows": count}]}),
    )?;
    has_backend(
        &trace,
        json!({"requests": 2 * count, "outcomes": {"answered": count, "given-up": count}}),
    )
}

#[derive(Clone, Copy, Debug)]
enum Closing {
    /// The client has yet to notice the FIN.
    FinFirst,
    FinCrossing,
    /// The server closes with the request unread, and its kernel sends a reset.
    Reset,
}

fn an_idle_connection_is_closed_as_it_is_reused(closing: Closing) -> Result<()> {
    let lab = served_by(match closing {
        Closing::FinFirst => |mut stream| {
            echo_once(&mut stream)?;
            thread::sleep(Duration::from_secs(1));
            Ok(())
        },
        Closing::FinCrossing => |mut stream| {
            echo_once(&mut stream)?;
            stream.read(&mut [0; 1024]).map(drop)
        },
        Closing::Reset => |mut stream| {
            echo_once(&mut stream)?;
            stream.peek(&mut [0]).map(drop)
        },
    })?;
    let trace = trace(&lab, "{shop}", fail_after_a_pause)?;
    trace.has(json!({"code": "idle-timeout", "severity": "error"}))?;
    trace.check(trace.alarms().len() == 1, "wanted one finding")?;
    has_backend(&trace, json!({"requests": 2, "failed_requests": 1}))
}

fn fail_after_a_pause(lab: &Lab) -> Result<()> {
    let mut connection = lab.client().connect("{shop}:443")?;
    connection.exchange(100)?;
    thread::sleep(Duration::from_millis(1500));
    ensure!(connection.exchange(100).is_err(), "the second request was answered");
    Ok(())
}

fn a_server_that_exits_has_no_idle_timeout() -> Result<()> {
    let lab = lab(Lab::with_empty_backend)?;
    let listener =
        lab.host(Role::Spare).enter(|| Ok(std::net::TcpListener::bind("0.0.0.0:8443")?))?;
    let server = thread::spawn(move || {
        let (mut stream, _) = listener.accept()?;
        echo_once(&mut stream)?;
        stream.read(&mut [0; 1024]).map(|_| drop(listener))
    });
    let trace = trace(&lab, "{shop}", fail_after_a_pause)?;
    ensure!(matches!(server.join(), Ok(Ok(()))), "the server failed");
    trace.has(json!({"type": "summary", "findings": [{"code": "connection-closed"}]}))?;
    trace.check(trace.alarms().len() == 1, "wanted one finding")
}

fn a_greeting_that_does_not_come_is_a_failure() -> Result<()> {
    static CONNECTIONS: AtomicU32 = AtomicU32::new(0);
    let lab = served_by(|mut stream| match CONNECTIONS.fetch_add(1, Ordering::Relaxed) {
        0 | 2 => Ok(()),
        1 => stream.write_all(b"220 ready\r\n"),
        _ => Server::collect(stream),
    })?;
    let trace = trace(&lab, "{shop}", |lab| {
        // The first is closed before the server is known to greet, and the last is a health check.
        for wait_ms in [300, 300, 300, 2200, 0] {
            let connection = lab.client().connect("{shop}:443")?;
            thread::sleep(Duration::from_millis(wait_ms));
            drop(connection);
        }
        Ok(())
    })?;
    trace.has(json!({"code": "connection-closed", "severity": "error"}))?;
    trace
        .has(json!({"code": "request-unanswered", "severity": "error", "message": "*greeting"}))?;
    has_backend(&trace, json!({"requests": 2, "outcomes": {"closed": 1, "given-up": 1}}))
}

fn answer_all_but_polls(mut stream: TcpStream) -> io::Result<()> {
    let mut request = [0; 1024];
    while stream.read(&mut request)? > 0 {
        if !request.starts_with(b"GET /poll") {
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        }
    }
    Ok(())
}

fn connect(lab: &Lab) -> Result<TcpStream> {
    let address = lab.family.expand("{shop}:443");
    lab.host(Role::Client).enter(|| Ok(TcpStream::connect(&address)?))
}

fn start_poll(lab: &Lab) -> Result<TcpStream> {
    let mut stream = connect(lab)?;
    stream.write_all(b"GET /poll HTTP/1.1\r\n\r\n")?;
    Ok(stream)
}

fn clients_that_leave_alike_while_others_are_answered_get_a_warning() -> Result<()> {
    let lab = served_by(answer_all_but_polls)?;
    let trace = trace(&lab, "{shop}", |lab| {
        (0..3).try_for_each(|_| {
            let _poll = start_poll(lab)?;
            lab.client().connect("{shop}:443")?.ask(b"GET / HTTP/1.1\r\n\r\n")?;
            thread::sleep(Duration::from_millis(2200));
            Ok(())
        })
    })?;
    let finding = json!({"code": "request-unanswered", "severity": "warning", "flows": 3});
    trace.has(json!({"type": "summary", "findings": [finding]})).map(drop)
}

fn requests_that_still_wait_are_pointed_out() -> Result<()> {
    let lab = served_by(answer_all_but_polls)?;
    for is_serving in [false, true] {
        let tracer = Tracer::start(&lab, "{shop}")?;
        let _polls = [start_poll(&lab)?, start_poll(&lab)?];
        thread::sleep(Duration::from_millis(2500));
        if is_serving {
            lab.client().connect("{shop}:443")?.ask(b"GET / HTTP/1.1\r\n\r\n")?;
        }
        let trace = tracer.stop()?;
        let said =
            trace.has(json!({"type": "summary", "patterns": ["*has yet to answer 2 requests*"]}));
        trace.check(
            said.is_ok() != is_serving,
            "wanted them named only at a server that answers nobody",
        )?;
    }
    Ok(())
}

fn a_server_that_stops_reading_is_named_while_its_clients_wait() -> Result<()> {
    let lab = served_by(|mut stream| {
        echo_once(&mut stream)?;
        thread::sleep(Duration::from_secs(20));
        Ok(())
    })?;
    let tracer = Tracer::start(&lab, "{shop}")?;
    let mut pool = [start_poll(&lab)?, start_poll(&lab)?];
    for stream in &mut pool {
        ensure!(stream.read(&mut [0; 1024])? > 0, "the first request had no answer");
        stream.write_all(b"GET / HTTP/1.1\r\n\r\n")?;
    }
    thread::sleep(Duration::from_secs(3));
    let trace = tracer.stop()?;
    trace
        .has(json!({"code": "request-unanswered", "severity": "warning", "message": "*unread*"}))?;
    let finding = json!({"code": "request-unanswered", "severity": "error", "flows": 2});
    trace.has(json!({"type": "summary", "findings": [finding]}))?;
    has_backend(&trace, json!({"requests": 4, "failed_requests": 2}))
}

fn a_server_that_reads_late_has_not_failed() -> Result<()> {
    let lab = served_by(|stream| {
        thread::sleep(Duration::from_secs(3));
        answer_all_but_polls(stream)
    })?;
    let tracer = Tracer::start(&lab, "{shop}")?;
    let (_poll, mut other) = (start_poll(&lab)?, connect(&lab)?);
    other.write_all(b"GET / HTTP/1.1\r\n\r\n")?;
    ensure!(other.read(&mut [0; 1024])? > 0, "the request had no answer");
    let trace = tracer.stop()?;
    let finding = json!({"code": "request-unanswered", "severity": "warning"});
    trace.has(json!({"type": "summary", "findings": [finding]}))?;
    has_backend(&trace, json!({"requests": 2, "failed_requests": 0}))
}

fn a_one_way_message_may_stay_unread() -> Result<()> {
    let lab = served_by(|stream| {
        thread::sleep(Duration::from_secs(5));
        Server::collect(stream)
    })?;
    let tracer = Tracer::start(&lab, "{shop}")?;
    let mut stream = connect(&lab)?;
    stream.write_all(b"a line of a log\n")?;
    thread::sleep(Duration::from_secs(3));
    let trace = tracer.stop()?;
    trace.check(trace.alarms().is_empty(), "wanted no finding")
}

fn no_payload_reaches_a_capture() -> Result<()> {
    const SECRET: &str = "zqxj";
    let lab = served_by(|mut stream| {
        while stream.read(&mut [0; 1024])? > 0 {
            stream.write_all(
                format!("HTTP/1.1 503 {SECRET}\r\nX-Token: {SECRET}\r\n\r\n").as_bytes(),
            )?;
        }
        Ok(())
    })?;
    let folder = Folder::new(&lab)?;
    let tracer = folder.record(&lab, Role::Node, "trace", "--all")?;
    let mut connection = lab.client().connect("{shop}:443")?;
    for request in [format!("GET /{SECRET} HTTP/1.1\r\n\r\n"), SECRET.repeat(20)] {
        connection.ask(request.as_bytes())?;
    }
    lab.client().datagrams("{shop}:514")?.send(SECRET.as_bytes())?;
    let (live, replay) = (tracer.stop()?, folder.read("trace.pcapng")?);
    for trace in [&live, &replay] {
        has_backend(trace, json!({"requests": 2, "http": {"503": 2}}))?;
        trace.check(!trace.screen().contains(SECRET), "the output has payload")?;
    }
    let capture = fs::read(folder.path("trace.pcapng"))?;
    ensure!(
        !capture.windows(SECRET.len()).any(|it| it == SECRET.as_bytes()),
        "the capture has payload"
    );
    Ok(())
}

fn a_sidecars_call_is_the_applications() -> Result<()> {
    const DELAY: Duration = Duration::from_millis(50);
    let lab = lab(Lab::kubenet)?;
    let pod = lab.host(Role::Client);
    // The proxy is this process, and calls from a port of its own.
    pod.iptables("nat", "-A OUTPUT -p tcp ! --sport 15002 -j REDIRECT --to-ports 15001")?;
    let listener = pod.enter(|| Ok(std::net::TcpListener::bind("127.0.0.1:15001")?))?;
    let trace = trace(&lab, "{shop}", |lab| {
        pod.feed("bash", "exec 3<>/dev/tcp/{shop}/443")?;
        let (application, _) = listener.accept()?;
        thread::sleep(DELAY);
        lab.client().port(15002).fetch("{shop}:443")?;
        Ok(application.shutdown(Shutdown::Both)?)
    })?;
    let onward = json!({"step": "connect", "on_behalf_of": {"process": {"name": "bash"}, "called": "{shop}:443"}});
    trace.has_path(&[
        json!({"step": "dnat", "in_pod": true}),
        onward.clone(),
        json!({"step": "egress", "dst": "{api}"}),
    ])?;
    let after = trace.has(onward)?["on_behalf_of"]["after_us"].as_u64();
    trace.check(
        after >= Some(DELAY.as_micros() as u64),
        "the time between the calls is too short",
    )?;
    trace.has(
        json!({"type": "summary", "flows": 1, "backends": [{"attempts": 1, "requests": 1}]}),
    )?;
    trace.has_no_alarm()
}

fn the_slowest_requests_are_listed() -> Result<()> {
    const DELAY: Duration = Duration::from_millis(700);
    let lab = served_by(|stream| echo_after(stream, DELAY))?;
    let folder = Folder::new(&lab)?;
    let tracer = Tracer::start(&lab, &format!("--all {}", folder.write("trace.pcapng")))?;
    let client: Client = lab.client();
    for to in ["{api}:8443", "{shop}:443", "{api}:8443", "{api}:8443"] {
        client.fetch(to)?;
    }
    tracer.stop()?;
    let replay = folder.read("trace.pcapng --slowest 2")?;
    let slowest = &replay.has(json!({"type": "summary"}))?["slowest"];
    let backends =
        [0, 1, 2].map(|it| slowest[it]["backend"]["address"].as_str().map(str::to_owned));
    let wanted = [Some("{spare}:8443"), Some("{api}:8443"), None]
        .map(|it| it.map(|it| lab.family.expand(it)));
    replay.check(backends == wanted, "wanted the two slowest, in order")?;
    replay.check(
        slowest[0]["took_us"].as_u64() >= Some(DELAY.as_micros() as u64),
        "its time is too short",
    )
}
