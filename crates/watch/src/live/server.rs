//! Serves `/metrics` and `/healthz`, on a thread of its own.
//!
//! It never stops accepting. The listen queue is first in, first out, so a kubelet's probe would wait there behind
//! every idle client. With too many connections, an old one is closed instead.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use hyper::{
    Method, Request, Response, StatusCode, body::Incoming, header, server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    task::JoinHandle,
    time::timeout,
};

/// These two limit what clients that never finish a request can hold.
const MAX_CONNECTIONS: usize = 256;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);
/// A SYN that finds the accept queue full is dropped, and retransmitted only after a second. `somaxconn` caps this.
const BACKLOG: u32 = 4096;
const REQUEST_BYTES: usize = 16 << 10;
/// A watch that has taken in nothing for this long is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(60);
const PLAIN: &str = "text/plain; charset=utf-8";

/// When the watch last processed its records, for `/healthz`.
#[derive(Default)]
pub(super) struct Heartbeat(Mutex<Option<Instant>>);

impl Heartbeat {
    pub(super) fn beat(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
    }

    fn health(&self) -> (StatusCode, &'static str) {
        match *self.0.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(last) if last.elapsed() < STUCK_AFTER => (StatusCode::OK, "ok\n"),
            Some(_) => (StatusCode::SERVICE_UNAVAILABLE, "stuck\n"),
            None => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
        }
    }
}

pub(super) fn start(
    address: SocketAddr,
    registry: Registry,
    heartbeat: Arc<Heartbeat>,
) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // A kernel may have no IPv6 at all.
    let in_ipv4 = SocketAddr::from((Ipv4Addr::UNSPECIFIED, address.port()));
    let listener = match runtime.block_on(async { listen(address) }) {
        Err(error)
            if address.ip() == Ipv6Addr::UNSPECIFIED
                && error.raw_os_error() == Some(libc::EAFNOSUPPORT) =>
        {
            runtime.block_on(async { listen(in_ipv4) })?
        }
        bound => bound?,
    };
    thread::spawn(move || runtime.block_on(serve(listener, registry, heartbeat)));
    Ok(())
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

async fn serve(listener: TcpListener, registry: Registry, heartbeat: Arc<Heartbeat>) {
    let mut open = VecDeque::new();
    loop {
        let accepted = listener.accept().await;
        open.retain(|(_, task): &(IpAddr, JoinHandle<()>)| !task.is_finished());
        // `accept` may have failed with EMFILE, which closing a connection cures.
        let has_made_room =
            (accepted.is_err() || open.len() >= MAX_CONNECTIONS) && close_one(&mut open);
        match accepted {
            Ok((stream, peer)) => {
                let task =
                    tokio::spawn(serve_connection(stream, registry.clone(), heartbeat.clone()));
                open.push_back((peer.ip(), task));
            }
            Err(_) if has_made_room => {}
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
        // The connections that have a request are answered before the next is accepted.
        tokio::task::yield_now().await;
    }
}

/// Closes the oldest connection of the peer that has the most, so that one peer cannot crowd out the others.
fn close_one(open: &mut VecDeque<(IpAddr, JoinHandle<()>)>) -> bool {
    let mut counts = HashMap::<IpAddr, usize>::new();
    open.iter().for_each(|(peer, _)| *counts.entry(*peer).or_default() += 1);
    let most = counts.values().max();
    let oldest = open.iter().position(|(peer, _)| counts.get(peer) == most);
    oldest.and_then(|at| open.remove(at)).map(|(_, task)| task.abort()).is_some()
}

async fn serve_connection(stream: TcpStream, registry: Registry, heartbeat: Arc<Heartbeat>) {
    let service = service_fn(|request| {
        std::future::ready(Ok::<_, Infallible>(answer(&request, &registry, &heartbeat)))
    });
    let mut http = http1::Builder::new();
    let connection = http
        .keep_alive(false)
        .max_buf_size(REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    // A client that fails or times out is no error of the watch.
    let _ = timeout(CONNECTION_TIMEOUT, connection).await;
}

fn answer(
    request: &Request<Incoming>,
    registry: &Registry,
    heartbeat: &Heartbeat,
) -> Response<String> {
    let (status, kind, body) = match request.uri().path() {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, PLAIN, String::new())
        }
        "/metrics" => match TextEncoder::new().encode_to_string(&registry.gather()) {
            Ok(text) => (StatusCode::OK, TEXT_FORMAT, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, PLAIN, error.to_string()),
        },
        "/healthz" | "/readyz" | "/livez" => {
            let (status, word) = heartbeat.health();
            (status, PLAIN, word.to_owned())
        }
        _ => (StatusCode::NOT_FOUND, PLAIN, "There are /metrics and /healthz.\n".to_owned()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
    response
}
