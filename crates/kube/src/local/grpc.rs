//! Unary gRPC calls over a Unix socket, which is all that reading CRI takes.

use std::path::Path;

use bytes::{BufMut, Bytes, BytesMut};
use h2::client::SendRequest;
use prost::Message;
use tokio::net::UnixStream;
use tokio::task::JoinSet;

/// The kubelet's own limit.
const MAX_MESSAGE: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Http2(#[from] h2::Error),
    #[error(transparent)]
    Request(#[from] http::Error),
    #[error("gRPC status {0}")]
    Status(String),
    #[error("its answer is not a CRI message")]
    Malformed,
    #[error("it did not answer in time")]
    Timeout,
}

pub(super) struct Channel {
    requests: SendRequest<Bytes>,
    _connection: JoinSet<Result<(), h2::Error>>,
}

impl Channel {
    pub(super) async fn open(socket: &Path) -> Result<Self, Error> {
        let (requests, connection) =
            h2::client::handshake(UnixStream::connect(socket).await?).await?;
        Ok(Self { requests, _connection: JoinSet::from_iter([connection]) })
    }

    pub(super) async fn call<R: Message + Default>(
        &self,
        path: &str,
        message: impl Message,
    ) -> Result<R, Error> {
        let head = http::Request::post(format!("http://localhost{path}"))
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .body(())?;
        let (response, mut sending) =
            self.requests.clone().ready().await?.send_request(head, false)?;
        // A frame is a compression flag, a length and the message.
        let mut frame = BytesMut::new();
        frame.put_u8(0);
        frame.put_u32(u32::try_from(message.encoded_len()).map_err(|_| Error::Malformed)?);
        frame.put_slice(&message.encode_to_vec());
        sending.send_data(frame.freeze(), true)?;

        let (head, mut body) = response.await?.into_parts();
        let mut frame = Vec::new();
        while let Some(chunk) = body.data().await.transpose()? {
            body.flow_control().release_capacity(chunk.len())?;
            frame.extend_from_slice(&chunk);
            if frame.len() > MAX_MESSAGE {
                return Err(Error::Malformed);
            }
        }
        // A call that fails at once has its status in the headers.
        let trailers = body.trailers().await?.unwrap_or(head.headers);
        let status = trailers.get("grpc-status").and_then(|it| it.to_str().ok());
        match (status.ok_or(Error::Malformed)?, frame.as_slice()) {
            ("0", [0, _, _, _, _, message @ ..]) => {
                R::decode(message).map_err(|_| Error::Malformed)
            }
            ("0", _) => Err(Error::Malformed),
            (status, _) => Err(Error::Status(status.to_owned())),
        }
    }
}
