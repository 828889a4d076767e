//! Conversations with the sizes that real programs give their segments.

extern crate std;

use std::vec::Vec;

use super::{RequestEnd as End, *};
use crate::MessageClass::{self, *};

#[derive(Clone, Copy)]
enum Step {
    Client(MessageClass, u16, u32),
    Server(MessageClass, u16, u32),
    ClientFin,
    ServerFin,
    ServerReset,
    WaitMs(u64),
}
use Step::*;

const fn asks(bytes: u32) -> Step {
    Client(TlsData, bytes as u16, bytes)
}

const fn tells(bytes: u32) -> Step {
    Server(TlsData, bytes as u16, bytes)
}

const GET: Step = Client(HttpRequest, 0, 80);
const OK: Step = Server(HttpStatus, 200, 120);
const HELLOS: [Step; 2] = [Client(ClientHello, 0, 517), Server(ServerHello, 0, 1500)];
const TLS13: [Step; 3] = [HELLOS[0], HELLOS[1], Client(ChangeCipherSpec, 0, 80)];
const TICKETS: [Step; 2] = [tells(287), tells(287)];

/// The number of requests, and each ending with its wait in milliseconds.
fn run(parts: &[&[Step]]) -> (u32, Vec<(End, u32)>) {
    let (mut tracker, mut time) = (RequestTracker::from_syn(), MILLISECOND);
    let (mut requests, mut ends) = (0, Vec::new());
    for step in parts.concat() {
        let segment = |class, number, bytes| DataSegment {
            time,
            bytes,
            message: MessageStart { class, number },
        };
        let update = match step {
            Client(class, number, bytes) => tracker.client_data(&segment(class, number, bytes)),
            Server(class, number, bytes) => tracker.server_data(&segment(class, number, bytes)),
            ClientFin => tracker.client_leaves(time),
            ServerFin => tracker.server_closes(time, false),
            ServerReset => tracker.server_closes(time, true),
            WaitMs(wait) => {
                time += wait * MILLISECOND;
                continue;
            }
        };
        requests += u32::from(update.new_requests);
        ends.extend((update.end != End::None).then_some((update.end, update.waited_us / 1000)));
    }
    (requests, ends)
}

#[track_caller]
fn check(parts: &[&[Step]], requests: u32, ends: &[(End, u32)]) {
    assert_eq!(run(parts), (requests, ends.to_vec()));
}

#[test]
fn each_request_of_a_connection_is_counted_and_timed() {
    let failure = [GET, Server(HttpStatus, 100, 25), WaitMs(7), Server(HttpStatus, 503, 90)];
    let body = [Server(Other, 0, 9000), ClientFin, ServerFin];
    check(
        &[&[GET, WaitMs(3), OK], &failure, &body],
        2,
        &[(End::Answered, 3), (End::ErrorAnswer, 7)],
    );
}

#[test]
fn no_length_excuses_a_request_in_the_clear() {
    for bytes in 1..200 {
        let begin = [Client(Other, 0, 14), Server(Other, 0, 5), Client(Other, 0, bytes)];
        check(
            &[&begin, &[WaitMs(3000), ClientFin]],
            2,
            &[(End::Answered, 0), (End::GivenUp, 3000)],
        );
        check(&[&begin, &[ServerReset]], 2, &[(End::Answered, 0), (End::Reset, 0)]);
    }
}

#[test]
fn a_goodbye_needs_no_answer() {
    let session = [Client(Other, 0, 40), Server(Other, 0, 60), Client(Other, 0, 5)];
    check(&[&session, &[ServerFin, ClientFin]], 1, &[(End::Answered, 0)]);
    let after_one_way = [Client(Other, 0, 30), WaitMs(50), Client(Other, 0, 6), ServerFin];
    check(&[&session[..2], &after_one_way], 2, &[(End::Answered, 0)]);
    check(&[&[Client(CancelRequest, 0, 16), ServerFin]], 0, &[]);
    let in_tls = [asks(90), tells(200), asks(27), tells(24), ServerFin, asks(24), ServerReset];
    check(&[&TLS13, &TICKETS, &in_tls], 1, &[(End::Answered, 0)]);
}

#[test]
fn a_half_closed_client_gets_its_answer() {
    check(&[&[GET, ClientFin, WaitMs(3000), OK, ServerFin]], 1, &[(End::Answered, 3000)]);
}

#[test]
fn a_server_that_closes_has_not_answered() {
    check(&[&[GET, ServerFin]], 1, &[(End::Closed, 0)]);
    check(&[&[ServerFin, GET, ServerReset]], 1, &[(End::Closed, 0)]);
    check(&[&TLS13, &[asks(99)], &TICKETS, &[tells(24), ServerFin]], 1, &[(End::Closed, 0)]);
}

#[test]
fn close_notify_is_told_from_an_answer_of_two_bytes_by_what_follows() {
    let begin = [&TLS13[..], &[asks(99)], &TICKETS, &[tells(24), asks(24)]].concat();
    check(&[&begin, &[ServerFin, ClientFin]], 1, &[(End::Closed, 0)]);
    check(&[&begin, &[ClientFin, ServerFin]], 1, &[(End::Closed, 0)]);
    check(&[&begin, &[tells(24), ServerFin]], 1, &[(End::Answered, 0)]);
}

#[test]
fn no_length_excuses_a_request_in_tls_that_cannot_be_http2() {
    for bytes in 29..200 {
        let talk = [asks(36), WaitMs(200), tells(29), asks(bytes), WaitMs(3000), ClientFin];
        check(&[&TLS13, &TICKETS, &talk], 2, &[(End::Answered, 200), (End::GivenUp, 3000)]);
    }
}

#[test]
fn a_request_after_the_servers_close_notify_is_lost() {
    let tls12 = [Client(TlsHandshake, 0, 158), Server(TlsHandshake, 0, 258)];
    let cases = [
        ([&TLS13[..], &TICKETS].concat(), asks(52), tells(24)),
        ([HELLOS, tls12].concat(), asks(59), Server(EncryptedAlert, 0, 31)),
    ];
    for (handshake, request, close_notify) in cases {
        let reuse = [WaitMs(1000), close_notify, ServerFin, WaitMs(300), request, ServerReset];
        let ends = [(End::Answered, 0), (End::Closed, 0)];
        check(&[&handshake, &[request, tells(171)], &reuse], 2, &ends);
    }
}

#[test]
fn a_request_that_crosses_a_rejection_is_not_counted_again() {
    let with_certificate = [Client(ChangeCipherSpec, 0, 110), tells(24)];
    check(&[&HELLOS, &with_certificate, &[ServerReset]], 1, &[(End::TlsAlert, 0)]);
    let crossing = [ServerFin, asks(170), ServerReset];
    check(&[&HELLOS, &with_certificate, &crossing], 1, &[(End::TlsAlert, 0)]);
    let header = [Client(ProxyHeader, 0, 42), Server(HttpStatus, 400, 309), GET, ServerFin];
    check(&[&header], 1, &[(End::Answered, 0)]);
}

#[test]
fn neither_a_handshake_nor_a_ticket_is_an_answer() {
    let late = [WaitMs(418), tells(300), asks(24), ClientFin];
    let tls12 = [Client(TlsHandshake, 0, 93), Server(TlsHandshake, 0, 258), asks(106)];
    let preludes: [&[&[Step]]; _] = [
        &[&TLS13, &[asks(99)], &TICKETS],
        &[&TLS13, &[tells(287), asks(99), tells(287)]],
        &[&TLS13, &[asks(99), Server(TlsData, 287, 574)]],
        &[&TLS13, &[asks(99), tells(1100)]],
        &[&HELLOS, &tls12],
        &[&TLS13, &[asks(86), asks(60)], &TICKETS, &[tells(71), asks(31)]],
    ];
    for prelude in preludes {
        check(&[&prelude.concat(), &late], 1, &[(End::Answered, 418)]);
    }
}

#[test]
fn a_hang_inside_tls_is_given_up_on() {
    let leaves = [WaitMs(3000), asks(24), tells(24), ServerFin, ClientFin];
    check(&[&TLS13, &[asks(99)], &TICKETS, &leaves], 1, &[(End::GivenUp, 3000)]);
    let http2 = [tells(71), asks(31)];
    check(&[&TLS13, &[asks(86), asks(60)], &TICKETS, &http2, &leaves], 1, &[(End::GivenUp, 3000)]);
    // The server's SETTINGS, or its acknowledgement of the client's, come between the preface and the request.
    let orders: [&[Step]; _] = [
        &[asks(86), tells(71), asks(60), asks(31)],
        &[tells(62), asks(86), tells(31), asks(60), asks(31)],
        &[tells(62), asks(86), asks(60), tells(31), asks(31)],
    ];
    for order in orders {
        check(&[&TLS13, &TICKETS, order, &leaves], 1, &[(End::GivenUp, 3000)]);
    }
    // One record may be a ticket or the answer.
    check(&[&TLS13, &[asks(99), tells(1100)], &leaves], 1, &[]);
}

#[test]
fn control_frames_are_no_requests() {
    let idle = [WaitMs(5000), ClientFin];
    let plain =
        [Client(Http2Preface, 0, 64), Server(Http2Control, 0, 40), Client(Http2Control, 0, 9)];
    check(&[&plain, &idle], 0, &[]);
    let in_tls =
        [asks(86), asks(60), tells(71), asks(31), WaitMs(2), tells(900), asks(35), asks(39)];
    check(&[&TLS13, &TICKETS, &in_tls, &idle], 1, &[(End::Answered, 2)]);
}

#[test]
fn each_failure_of_a_handshake_is_one_request() {
    let cases: [(&[&[Step]], End); _] = [
        (&[&[HELLOS[0], Server(HttpStatus, 400, 150), ServerFin]], End::ServerLacksTls),
        (&[&[GET, Server(TlsAlert, 70, 7), ServerFin]], End::ClientLacksTls),
        (&[&[HELLOS[0], Server(TlsAlert, 40, 7), ServerFin]], End::TlsAlert),
        (&[&HELLOS, &[Client(TlsAlert, 48, 7), ClientFin]], End::TlsAlert),
        (&[&HELLOS, &[Client(ChangeCipherSpec, 0, 30), ClientFin]], End::TlsAlert),
        (&[&TLS13, &[asks(99), tells(24), ServerReset]], End::TlsAlert),
        (&[&HELLOS, &[ClientFin, ServerFin]], End::LeftAtCertificate),
        (&[&TLS13, &TICKETS, &[asks(24), ClientFin]], End::LeftAfterHandshake),
    ];
    for (parts, end) in cases {
        check(parts, 1, &[(end, 0)]);
    }
}

#[test]
fn a_stream_is_not_judged() {
    let line = Client(Other, 0, 100);
    check(&[&[line, WaitMs(1000), line, WaitMs(5000), ClientFin]], 1, &[]);
    let upgrade = [GET, Server(HttpStatus, 101, 130), line, WaitMs(5000), ServerFin];
    check(&[&upgrade], 1, &[(End::Answered, 0)]);
}
