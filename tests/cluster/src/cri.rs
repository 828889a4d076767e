//! The kubelet's side of CRI, as far as starting and removing a sandbox.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use prost::encoding::{int32, string};
use prost::{Message, encoding};

const NAMESPACE_OF_NODE: i32 = 2;

/// Starts a sandbox and returns its id.
pub(crate) fn run_sandbox(
    socket: &Path,
    namespace: &str,
    name: &str,
    uid: &str,
    host_network: bool,
) -> Result<String> {
    let mut metadata = Vec::new();
    for (tag, text) in [(1, name), (2, uid), (3, namespace)] {
        string::encode(tag, &text.to_owned(), &mut metadata);
    }
    let mut config = nested(&[1], metadata);
    if host_network {
        let mut options = Vec::new();
        int32::encode(1, &NAMESPACE_OF_NODE, &mut options);
        // linux, security_context, namespace_options
        config.extend(nested(&[8, 2, 1], options));
    }
    // A message whose only field is string number 1 is how prost encodes a `String`.
    Ok(String::decode(call(socket, "RuntimeService/RunPodSandbox", nested(&[1], config))?)?)
}

pub(crate) fn remove_sandbox(socket: &Path, id: &str) -> Result<()> {
    for method in ["RuntimeService/StopPodSandbox", "RuntimeService/RemovePodSandbox"] {
        call(socket, method, id.to_owned().encode_to_vec())?;
    }
    Ok(())
}

pub(crate) fn is_serving(socket: &Path) -> bool {
    call(socket, "RuntimeService/ListPodSandbox", Vec::new()).is_ok()
}

pub(crate) fn has_image(socket: &Path, image: &str) -> bool {
    let request = nested(&[1], image.to_owned().encode_to_vec());
    call(socket, "ImageService/ImageStatus", request).is_ok_and(|status| !status.is_empty())
}

/// `message` as the field at the end of a path of field numbers.
fn nested(path: &[u32], message: Vec<u8>) -> Vec<u8> {
    path.iter().rev().fold(message, |inner, tag| {
        let mut outer = Vec::new();
        encoding::bytes::encode(*tag, &inner, &mut outer);
        outer
    })
}

fn call(socket: &Path, method: &str, message: Vec<u8>) -> Result<Bytes> {
    let exchange = async {
        let stream = tokio::net::UnixStream::connect(socket).await?;
        let (client, connection) = h2::client::handshake(stream).await?;
        tokio::spawn(connection);
        let uri = format!("http://localhost/runtime.v1.{method}");
        let head = http::Request::post(uri).header("content-type", "application/grpc").body(())?;
        let (response, mut sending) = client.ready().await?.send_request(head, false)?;
        let length = u32::try_from(message.len())?.to_be_bytes();
        sending.send_data([&[0][..], &length, &message].concat().into(), true)?;
        let (head, mut body) = response.await?.into_parts();
        let mut frame = Vec::new();
        while let Some(chunk) = body.data().await {
            frame.extend(chunk?);
        }
        let trailers = body.trailers().await?.unwrap_or(head.headers);
        ensure!(trailers.get("grpc-status").is_some_and(|it| it == "0"), "{method}: {trailers:?}");
        Ok(Bytes::copy_from_slice(frame.get(5..).context("the answer is cut short")?))
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { tokio::time::timeout(Duration::from_secs(120), exchange).await })?
}
