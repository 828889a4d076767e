//! Just enough DNS for one question and its answer.

use std::net::Ipv4Addr;

pub const QUESTION: &str = "shop.retail.svc.lab.test";
pub const ANSWER: Ipv4Addr = Ipv4Addr::new(172, 28, 9, 9);

const TYPE_A_CLASS_IN: [u8; 4] = [0, 1, 0, 1];

pub(super) fn query(id: u16) -> Vec<u8> {
    let recursion_desired = 0x0100;
    let header = [id, recursion_desired, 1, 0, 0, 0];
    let mut message: Vec<u8> = header.into_iter().flat_map(u16::to_be_bytes).collect();
    for label in QUESTION.split('.').chain([""]) {
        message.push(label.len() as u8);
        message.extend(label.bytes());
    }
    message.extend(TYPE_A_CLASS_IN);
    message
}

pub(super) fn response(query: &[u8]) -> Option<Vec<u8>> {
    let (header, question) = query.split_at_checked(12)?;
    let flags_and_counts = [0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
    let (same_name, ttl, length) = ([0xc0, 12], 30_u32.to_be_bytes(), 4_u16.to_be_bytes());
    let record = [&same_name[..], &TYPE_A_CLASS_IN, &ttl, &length, &ANSWER.octets()].concat();
    Some([&header[..2], &flags_and_counts, question, &record].concat())
}
