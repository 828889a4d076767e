//! Classic BPF as libpcap encodes it (`pcap/bpf.h`).

use tracer_model::filter::{Expression, Instruction, Operand, Operation, Operator, Test};

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Classic {
    code: u16,
    if_true: u8,
    if_false: u8,
    constant: u32,
}

impl Classic {
    /// `None` for what the probes cannot run, which is a loop.
    pub(super) fn decode(self) -> Option<Instruction> {
        let Self { code, if_true, if_false, constant } = self;
        let word = u8::try_from(constant).ok().filter(|&word| word < Expression::MEMORY_WORDS);
        let with = if code & 0x08 == 0 { Operand::Constant(constant) } else { Operand::Index };
        let read =
            |size| Instruction::Read { offset: constant, size, is_indexed: code & 0x40 != 0 };
        Some(match code {
            0x00 => Instruction::Load(Operand::Constant(constant)),
            0x60 => Instruction::Load(Operand::Memory(word?)),
            0x80 => Instruction::Load(Operand::Length),
            0x87 => Instruction::Load(Operand::Index),
            0x01 => Instruction::LoadIndex(Operand::Constant(constant)),
            0x61 => Instruction::LoadIndex(Operand::Memory(word?)),
            0x81 => Instruction::LoadIndex(Operand::Length),
            0x07 => Instruction::LoadIndex(Operand::Accumulator),
            0x20 | 0x40 => read(4),
            0x28 | 0x48 => read(2),
            0x30 | 0x50 => read(1),
            0xb1 => Instruction::ReadHeaderLength { offset: constant },
            0x02 | 0x03 => Instruction::Store { word: word?, is_index: code == 0x03 },
            0x05 if constant.cast_signed() >= 0 => Instruction::Jump(constant),
            0x06 => Instruction::Return(Operand::Constant(constant)),
            0x16 => Instruction::Return(Operand::Accumulator),
            _ if code & 7 == 4 => Instruction::Calculate(Operation {
                operator: Operator::from_repr(code as u8 & 0xf0)?,
                with,
            }),
            _ if code & 7 == 5 => Instruction::Branch {
                test: Test::from_repr(code as u8 & 0xf0)?,
                with,
                if_true,
                if_false,
            },
            _ => return None,
        })
    }
}
