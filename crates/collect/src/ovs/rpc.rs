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

/// A daemon that takes longer to accept a connection, or to go on with its answer, is taken to hang.
const TIMEOUT: Duration = Duration::from_millis(1500);
/// The identifiers of half a million logical flows fit.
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
        // The time-out for writing is also the one for a listener whose queue is full.
        socket.set_write_timeout(Some(TIMEOUT))?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.connect(&SockAddr::unix(path)?)?;
        Ok(Self(socket.into()))
    }

    pub(super) fn stream(&self) -> &UnixStream {
        &self.0
    }

    /// An answer that is a refusal, or cannot be read, is an error of the kind `InvalidData`.
    pub(super) fn call<T: DeserializeOwned>(
        &mut self,
        method: &str,
        params: Value,
    ) -> io::Result<T> {
        self.0.write_all(
            json!({ "method": method, "params": params, "id": 0 }).to_string().as_bytes(),
        )?;
        let mut reader = serde_json::Deserializer::from_reader(BufReader::new(
            (&self.0).take(MAX_RESPONSE_BYTES),
        ));
        let response = RpcResponse::deserialize(&mut reader)?;
        response
            .result
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, response.error.to_string()))
    }

    /// The rows of a table that meet any of these conditions, or all if there is none.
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
