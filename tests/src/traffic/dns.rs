//! Just enough DNS for a question and its answer.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

pub const QUESTION: &str = "shop.retail.svc.lab.test";
pub const ANSWER: Ipv4Addr = Ipv4Addr::new(172, 28, 9, 9);

pub const A: u16 = 1;
pub const AAAA: u16 = 28;
pub const NOERROR: u8 = 0;
pub const SERVFAIL: u8 = 2;
pub const NXDOMAIN: u8 = 3;
pub const REFUSED: u8 = 5;

const CLASS_IN: u16 = 1;
const TRUNCATED: u8 = 0x02;

pub(super) fn query(id: u16) -> Vec<u8> {
    query_for(id, QUESTION, A)
}

pub(super) fn query_for(id: u16, name: &str, kind: u16) -> Vec<u8> {
    let recursion_desired = 0x0100;
    let header = [id, recursion_desired, 1, 0, 0, 0];
    let mut message: Vec<u8> = header.into_iter().flat_map(u16::to_be_bytes).collect();
    for label in name.split('.').chain([""]) {
        message.push(label.len() as u8);
        message.extend(label.bytes());
    }
    message.extend([kind, CLASS_IN].into_iter().flat_map(u16::to_be_bytes));
    message
}

pub fn response(query: &[u8]) -> Option<Vec<u8>> {
    let (header, question) = query.split_at_checked(12)?;
    let flags_and_counts = [0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
    let (same_name, ttl, length) = ([0xc0, 12], 30_u32.to_be_bytes(), 4_u16.to_be_bytes());
    let kind = [A, CLASS_IN].map(u16::to_be_bytes);
    let record = [&same_name[..], kind.as_flattened(), &ttl, &length, &ANSWER.octets()].concat();
    Some([&header[..2], &flags_and_counts, question, &record].concat())
}

/// A response with this code and no record.
pub fn empty(query: &[u8], code: u8) -> Option<Vec<u8>> {
    let (header, question) = query.split_at_checked(12)?;
    Some([&header[..2], &[0x81, 0x80 | code, 0, 1, 0, 0, 0, 0, 0, 0], question].concat())
}

pub fn truncated(query: &[u8]) -> Option<Vec<u8>> {
    let mut message = empty(query, NOERROR)?;
    message[2] |= TRUNCATED;
    Some(message)
}

pub fn asks_for(query: &[u8], kind: u16) -> bool {
    query.ends_with([kind, CLASS_IN].map(u16::to_be_bytes).as_flattened())
}

pub(super) fn code(response: &[u8]) -> u8 {
    response[3] & 0xf
}

pub(super) fn is_truncated(response: &[u8]) -> bool {
    response[2] & TRUNCATED != 0
}

/// Answers one query over TCP, and waits for the client to close.
pub fn serve(mut stream: TcpStream, responder: fn(&[u8]) -> Option<Vec<u8>>) -> io::Result<()> {
    if let Some(response) = responder(&read_message(&mut stream)?) {
        write_message(&mut stream, &response)?;
    }
    stream.read_to_end(&mut Vec::new()).map(drop)
}

pub(super) fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat())
}

pub(super) fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message)?;
    Ok(message)
}
