//! The encoding of extended BPF, as in `Documentation/bpf/standardization/instruction-set.rst`.

pub(super) const BYTES: usize = 8;

// Classes, and what is added to them.
pub(super) const LOAD: u8 = 0x61;
pub(super) const STORE: u8 = 0x63;
pub(super) const ALU32: u8 = 0x04;
pub(super) const ALU64: u8 = 0x07;
pub(super) const JUMP: u8 = 0x05;
pub(super) const JUMP32: u8 = 0x06;
pub(super) const FROM_REGISTER: u8 = 0x08;
pub(super) const MOVE: u8 = 0xb0;
pub(super) const TO_BIG_ENDIAN: u8 = 0xdc;
pub(super) const CALL: u8 = 0x85;
pub(super) const EXIT: u8 = 0x95;
pub(super) const IF_ZERO: u8 = 0x10;
pub(super) const IF_GREATER: u8 = 0x20;
pub(super) const IF_NOT_ZERO: u8 = 0x50;

#[derive(Clone, Copy)]
pub(super) struct Register(pub u8);

pub(super) const RESULT: Register = Register(0);
pub(super) const ARGUMENTS: [Register; 4] = [Register(1), Register(2), Register(3), Register(4)];

pub(super) fn encode(
    code: u8,
    to: Register,
    from: Register,
    offset: i16,
    constant: u32,
) -> [u8; BYTES] {
    let ([low, high], [a, b, c, d]) = (offset.to_le_bytes(), constant.to_le_bytes());
    [code, from.0 << 4 | to.0, low, high, a, b, c, d]
}
