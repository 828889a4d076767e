//! A pcap expression, as the classic BPF program that libpcap makes of it (see `bpf(4)`).

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Expression {
    pub text: String,
    /// For a packet from its IP header on. A capture holds only the text.
    #[serde(skip)]
    pub program: Vec<Instruction>,
}

impl PartialEq for Expression {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

/// A step of a machine that has an accumulator, an index register and sixteen words of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    /// Sets the accumulator, or the index.
    Load(Operand),
    LoadIndex(Operand),
    /// Sets the accumulator to one, two or four of the packet's bytes. Past its end, the packet does not match.
    Read {
        offset: u32,
        size: u8,
        is_indexed: bool,
    },
    /// Sets the index to four times the low half of the packet's byte, which is an IPv4 header's length.
    ReadHeaderLength {
        offset: u32,
    },
    /// Puts the accumulator, or the index, into memory.
    Store {
        word: u8,
        is_index: bool,
    },
    Calculate(Operation),
    /// Each jump passes over this many instructions.
    Jump(u32),
    Branch {
        test: Test,
        with: Operand,
        if_true: u8,
        if_false: u8,
    },
    /// The packet matches unless this is zero.
    Return(Operand),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Constant(u32),
    Accumulator,
    Index,
    Memory(u8),
    /// The packet's, as it would be with an Ethernet header.
    Length,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operation {
    pub operator: Operator,
    pub with: Operand,
}

/// The values are the bits that both classic and extended BPF have for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Operator {
    Add = 0x00,
    Subtract = 0x10,
    Multiply = 0x20,
    Divide = 0x30,
    Or = 0x40,
    And = 0x50,
    ShiftLeft = 0x60,
    ShiftRight = 0x70,
    Negate = 0x80,
    Remainder = 0x90,
    Xor = 0xa0,
}

/// The same holds for these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Test {
    Equal = 0x10,
    Greater = 0x20,
    GreaterOrEqual = 0x30,
    AnyBit = 0x40,
}

#[derive(Default)]
struct CbpfMachine {
    accumulator: u32,
    index: u32,
    memory: [u32; Expression::MEMORY_WORDS as usize],
    length: u32,
}

impl Expression {
    pub const MEMORY_WORDS: u8 = 16;
    pub const LINK_HEADER: u32 = 14;

    /// `length` is the packet's before it was cut.
    pub fn matches(&self, packet: &[u8], length: u32) -> bool {
        let length = length.saturating_add(Self::LINK_HEADER);
        let machine = CbpfMachine { length, ..CbpfMachine::default() };
        machine.run(&self.program, packet).is_some_and(|result| result != 0)
    }
}

impl CbpfMachine {
    fn run(mut self, program: &[Instruction], packet: &[u8]) -> Option<u32> {
        let mut next = 0;
        loop {
            let instruction = *program.get(next)?;
            next += 1;
            match instruction {
                Instruction::Load(operand) => self.accumulator = self.value(operand)?,
                Instruction::LoadIndex(operand) => self.index = self.value(operand)?,
                Instruction::Read { offset, size, is_indexed } => {
                    let at = offset.checked_add(if is_indexed { self.index } else { 0 })?;
                    let bytes = packet.get(at as usize..)?.get(..size.into())?;
                    self.accumulator =
                        bytes.iter().fold(0, |value, &byte| value << 8 | u32::from(byte));
                }
                Instruction::ReadHeaderLength { offset } => {
                    self.index = 4 * u32::from(packet.get(offset as usize)? & 0xf);
                }
                Instruction::Store { word, is_index } => {
                    *self.memory.get_mut(usize::from(word))? =
                        if is_index { self.index } else { self.accumulator };
                }
                Instruction::Calculate(operation) => {
                    self.accumulator = self.calculate(operation)?
                }
                Instruction::Jump(over) => next = next.checked_add(over as usize)?,
                Instruction::Branch { test, with, if_true, if_false } => {
                    let (left, right) = (self.accumulator, self.value(with)?);
                    let holds = match test {
                        Test::Equal => left == right,
                        Test::Greater => left > right,
                        Test::GreaterOrEqual => left >= right,
                        Test::AnyBit => left & right != 0,
                    };
                    next += usize::from(if holds { if_true } else { if_false });
                }
                Instruction::Return(operand) => return self.value(operand),
            }
        }
    }

    fn value(&self, operand: Operand) -> Option<u32> {
        match operand {
            Operand::Constant(value) => Some(value),
            Operand::Accumulator => Some(self.accumulator),
            Operand::Index => Some(self.index),
            Operand::Memory(word) => self.memory.get(usize::from(word)).copied(),
            Operand::Length => Some(self.length),
        }
    }

    fn calculate(&self, Operation { operator, with }: Operation) -> Option<u32> {
        let (left, right) = (self.accumulator, self.value(with)?);
        Some(match operator {
            Operator::Add => left.wrapping_add(right),
            Operator::Subtract => left.wrapping_sub(right),
            Operator::Multiply => left.wrapping_mul(right),
            Operator::Divide => left.checked_div(right)?,
            Operator::Remainder => left.checked_rem(right)?,
            Operator::Or => left | right,
            Operator::And => left & right,
            Operator::Xor => left ^ right,
            Operator::ShiftLeft => left.wrapping_shl(right),
            Operator::ShiftRight => left.wrapping_shr(right),
            Operator::Negate => left.wrapping_neg(),
        })
    }
}
