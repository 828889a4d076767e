//! Serves `/metrics` and `/healthz`, on a thread of its own.

use std::{
    convert::Infallible,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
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
use tokio::{sync::Semaphore, time::timeout};

/// Clients that never finish can hold no more than this, and for no longer.
const CONNECTIONS: usize = 64;
const CONNECTION_LIMIT: Duration = Duration::from_secs(5);
const REQUEST_BYTES: usize = 16 << 10;
/// A watch that has taken in nothing for this long is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(60);
const PLAIN: &str = "text/plain; charset=utf-8";

/// When the watch last showed that it works.
#[derive(Default)]
pub(super) struct Pulse(Mutex<Option<Instant>>);

impl Pulse {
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

pub(super) fn start(address: SocketAddr, registry: Registry, pulse: Arc<Pulse>) -> io::Result<()> {
    // A kernel may have no IPv6 at all.
    let in_ipv4 = SocketAddr::from((Ipv4Addr::UNSPECIFIED, address.port()));
    let listener = match TcpListener::bind(address) {
        Err(error)
            if address.ip() == Ipv6Addr::UNSPECIFIED
                && error.raw_os_error() == Some(libc::EAFNOSUPPORT) =>
        {
            TcpListener::bind(in_ipv4)?
        }
        bound => bound?,
    };
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    thread::spawn(move || runtime.block_on(serve(listener, registry, pulse)));
    Ok(())
}

async fn serve(listener: tokio::net::TcpListener, registry: Registry, pulse: Arc<Pulse>) {
    let places = Arc::new(Semaphore::new(CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            // There is no file descriptor to be had just now.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (registry, pulse) = (registry.clone(), pulse.clone());
        tokio::spawn(async move {
            let service = service_fn(|request| {
                std::future::ready(Ok::<_, Infallible>(answer(&request, &registry, &pulse)))
            });
            let mut http = http1::Builder::new();
            let connection = http
                .keep_alive(false)
                .max_buf_size(REQUEST_BYTES)
                .serve_connection(TokioIo::new(stream), service);
            // A client's failure is its own.
            let _ = timeout(CONNECTION_LIMIT, connection).await;
            drop(place);
        });
    }
}

fn answer(request: &Request<Incoming>, registry: &Registry, pulse: &Pulse) -> Response<String> {
    let (status, kind, body) = match request.uri().path() {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, PLAIN, String::new())
        }
        "/metrics" => match TextEncoder::new().encode_to_string(&registry.gather()) {
            Ok(text) => (StatusCode::OK, TEXT_FORMAT, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, PLAIN, error.to_string()),
        },
        "/healthz" | "/readyz" | "/livez" => {
            let (status, word) = pulse.health();
            (status, PLAIN, word.to_owned())
        }
        _ => (StatusCode::NOT_FOUND, PLAIN, "There are /metrics and /healthz.\n".to_owned()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
    response
}
