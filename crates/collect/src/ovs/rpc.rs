//! JSON-RPC on a Unix socket, which is what both unixctl and OVSDB (RFC 7047) speak.

use std::{
    io::{self, BufReader, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
    time::Duration,
};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use socket2::{Domain, SockAddr, Socket, Type};

/// A daemon counts as hung if a connect, a read or a write takes longer than this.
const TIMEOUT: Duration = Duration::from_millis(1500);
/// Enough for the UUIDs of half a million logical flows.
const MAX_RESPONSE_BYTES: u64 = 32 << 20;

pub(super) struct RpcConnection(UnixStream);

#[derive(Deserialize)]
struct RpcResponse<T> {
    result: Option<T>,
    #[serde(default)]
    error: Value,
}

#[derive(Deserialize)]
struct SelectResult<Row> {
    rows: Vec<Row>,
}

impl RpcConnection {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        // `SO_SNDTIMEO` also limits `connect()`, which blocks while the listener's backlog is full.
        socket.set_write_timeout(Some(TIMEOUT))?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.connect(&SockAddr::unix(path)?)?;
        Ok(Self(socket.into()))
    }

    pub(super) fn stream(&self) -> &UnixStream {
        &self.0
    }

    /// An error response, or one that cannot be parsed, gives an error of the kind `InvalidData`.
    pub(super) fn call<T: DeserializeOwned>(
        &mut self,
        method: &str,
        params: Value,
    ) -> io::Result<T> {
        let request = json!({ "method": method, "params": params, "id": 0 });
        self.0.write_all(request.to_string().as_bytes())?;
        let limited = BufReader::new((&self.0).take(MAX_RESPONSE_BYTES));
        let mut reader = serde_json::Deserializer::from_reader(limited);
        let response = RpcResponse::deserialize(&mut reader)?;
        response
            .result
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, response.error.to_string()))
    }

    /// The rows that meet any of these conditions, or all rows if there is none. OVSDB ANDs the
    /// conditions of one `select`, so each gets its own within the transaction.
    pub(super) fn select<Row: DeserializeOwned>(
        &mut self,
        (database, table): (&str, &str),
        any_of: &[Value],
        columns: &[&str],
    ) -> io::Result<Vec<Row>> {
        let select = |conditions: &[&Value]| json!({ "op": "select", "table": table, "where": conditions, "columns": columns });
        let mut params = vec![json!(database)];
        match any_of {
            [] => params.push(select(&[])),
            _ => params.extend(any_of.iter().map(|condition| select(&[condition]))),
        }
        let selected: Vec<SelectResult<Row>> = self.call("transact", params.into())?;
        Ok(selected.into_iter().flat_map(|selected| selected.rows).collect())
    }
}

/// OVSDB's `["uuid", TEXT]`.
#[derive(Clone, Deserialize)]
pub(super) struct Uuid(String, String);

impl Uuid {
    /// Its first 32 bits, by which cookies and hints refer to a row.
    pub(super) fn prefix(&self) -> Option<u32> {
        u32::from_str_radix(self.1.get(..8)?, 16).ok()
    }

    pub(super) fn condition(&self) -> Value {
        json!(["_uuid", "==", [self.0, self.1]])
    }
}

/// OVSDB's `["map", [[KEY, VALUE], …]]`.
#[derive(Deserialize)]
pub(super) struct OvsdbMap(serde::de::IgnoredAny, pub Vec<(String, String)>);

impl OvsdbMap {
    pub(super) fn get(&self, key: &str) -> Option<&str> {
        self.1.iter().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }
}
