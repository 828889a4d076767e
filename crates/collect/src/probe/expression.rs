//! Translates libpcap's classic BPF to eBPF, and writes that into the probes' [`ExpressionSlot`]s.
//!
//! The kernel translates classic BPF only for a whole socket filter, and the expression has to run inside the probes.
//! There a packet load becomes a call of `bpf_skb_load_bytes` in a tc program, and of `bpf_probe_read_kernel`
//! elsewhere.

use anyhow::{Context, Result, ensure};
use tracer_common::ExpressionSlot;
use tracer_model::filter::{Expression, Instruction, Operand, Operation, Operator, UsageError};

use self::SourceOperand::{Constant, In};
use super::instruction::*;

const SKB_LOAD_BYTES: u32 = 26;
const PROBE_READ_KERNEL: u32 = 113;

/// These four survive a helper's call.
const SOURCE: Register = Register(6);
const ACCUMULATOR: Register = Register(7);
const INDEX: Register = Register(8);
const START: Register = Register(9);
const FRAME: Register = Register(10);

// Offsets from the frame pointer. Classic BPF's scratch memory lies below them.
const READ: i16 = -4;
const AVAILABLE: i16 = -8;
const LENGTH: i16 = -12;

#[derive(Clone, Copy)]
enum SourceOperand {
    Constant(u32),
    In(Register),
}

/// Where a jump leads.
#[derive(Clone, Copy)]
enum JumpTarget {
    /// The classic instruction with this number.
    Classic(usize),
    End,
}

#[derive(Default)]
struct Assembler {
    code: Vec<[u8; BYTES]>,
    /// Where each classic instruction begins.
    starts: Vec<usize>,
    jumps: Vec<(usize, JumpTarget)>,
}

/// Writes the expression into both slots of the probes' object.
pub(super) fn insert(object: &mut [u8], expression: &Expression) -> Result<()> {
    for mark in [ExpressionSlot::IN_CONTEXT, ExpressionSlot::IN_MEMORY] {
        let code = translate(&expression.program, mark)
            .context("libpcap made a jump that leads nowhere")?;
        let filler = encode(ALU64 | MOVE, RESULT, RESULT, 0, mark);
        ensure!(
            code.len() + 2 <= ExpressionSlot::INSTRUCTIONS,
            UsageError("the expression is too long for the probes; give its addresses as targets, and its ports with --port".to_owned())
        );
        // The verifier refuses unreachable code, but removes code that a constant test skips. So such a test jumps over
        // the unused filler.
        let unused = ExpressionSlot::INSTRUCTIONS - code.len() - 2;
        let mut room = vec![encode(ALU64 | MOVE, RESULT, RESULT, 0, 0)];
        room.push(encode(JUMP | IF_ZERO, RESULT, RESULT, unused as i16, 0));
        room.extend(std::iter::repeat_n(filler, unused).chain(code));
        let at = object.windows(BYTES).position(|bytes| bytes == filler);
        let slot = at.and_then(|at| object.get_mut(at..at + ExpressionSlot::INSTRUCTIONS * BYTES));
        slot.context("the probes have no room for an expression")?
            .copy_from_slice(room.as_flattened());
    }
    Ok(())
}

fn memory(word: u8) -> i16 {
    LENGTH - 4 * (1 + i16::from(word))
}

fn translate(program: &[Instruction], mark: u32) -> Option<Vec<[u8; BYTES]>> {
    let mut out = Assembler::default();
    let [source, start, available, length] = ARGUMENTS;
    out.put(ALU64 | MOVE, SOURCE, In(source));
    out.put(ALU64 | MOVE, START, In(start));
    out.store(AVAILABLE, available);
    out.put(ALU32 | Operator::Add as u8, length, Constant(Expression::LINK_HEADER));
    out.store(LENGTH, length);
    for register in [ACCUMULATOR, INDEX] {
        out.put(ALU32 | MOVE, register, Constant(0));
    }
    for (number, instruction) in program.iter().enumerate() {
        out.starts.push(out.code.len());
        out.instruction(*instruction, number + 1, mark);
    }
    for (at, target) in std::mem::take(&mut out.jumps) {
        let to = match target {
            JumpTarget::Classic(number) => *out.starts.get(number)?,
            JumpTarget::End => out.code.len(),
        };
        // One that does not fit is in code that is refused for its length.
        let distance = i16::try_from(to.checked_sub(at + 1)?).unwrap_or(i16::MAX);
        out.code[at][2..4].copy_from_slice(&distance.to_le_bytes());
    }
    Some(out.code)
}

impl Assembler {
    fn instruction(&mut self, instruction: Instruction, next: usize, mark: u32) {
        match instruction {
            Instruction::Load(operand) => self.assign(ACCUMULATOR, operand),
            Instruction::LoadIndex(operand) => self.assign(INDEX, operand),
            Instruction::Read { offset, size, is_indexed } => {
                self.read(offset, size, is_indexed, mark);
                self.load_read(ACCUMULATOR, size);
            }
            Instruction::ReadHeaderLength { offset } => {
                self.read(offset, 1, false, mark);
                self.load_read(INDEX, 1);
                self.put(ALU32 | Operator::And as u8, INDEX, Constant(0xf));
                self.put(ALU32 | Operator::ShiftLeft as u8, INDEX, Constant(2));
            }
            Instruction::Store { word, is_index } => {
                self.store(memory(word), if is_index { INDEX } else { ACCUMULATOR })
            }
            Instruction::Calculate(Operation { operator, with }) => {
                let with =
                    if operator == Operator::Negate { Constant(0) } else { self.value(with) };
                if let (Operator::Divide | Operator::Remainder, In(divisor)) = (operator, with) {
                    self.fail_if(JUMP32 | IF_ZERO, divisor, Constant(0));
                }
                self.put(ALU32 | operator as u8, ACCUMULATOR, with);
            }
            Instruction::Jump(over) => {
                self.go_to(JumpTarget::Classic(next.saturating_add(over as usize)))
            }
            Instruction::Branch { test, with, if_true, if_false } => {
                let with = self.value(with);
                let target = JumpTarget::Classic(next + usize::from(if_true));
                self.jump(JUMP32 | test as u8, ACCUMULATOR, with, target);
                if if_false != 0 {
                    self.go_to(JumpTarget::Classic(next + usize::from(if_false)));
                }
            }
            Instruction::Return(operand) => {
                self.assign(RESULT, operand);
                self.go_to(JumpTarget::End);
            }
        }
    }

    /// Copies some of the packet's bytes to the stack.
    fn read(&mut self, offset: u32, size: u8, is_indexed: bool, mark: u32) {
        let [first, second, third, fourth] = ARGUMENTS;
        let (size, at) = (Constant(size.into()), Register(5));
        self.put(ALU32 | MOVE, at, Constant(offset));
        if is_indexed {
            self.put(ALU64 | Operator::Add as u8, at, In(INDEX));
        }
        let destination = if mark == ExpressionSlot::IN_CONTEXT {
            // This helper knows where the packet ends, and takes an offset of 32 bits.
            self.fail_if(JUMP | IF_GREATER, at, Constant(u16::MAX.into()));
            self.put(ALU64 | MOVE, first, In(SOURCE));
            self.sum(second, START, In(at));
            self.put(ALU64 | MOVE, fourth, size);
            third
        } else {
            self.sum(first, at, size);
            self.code.push(encode(LOAD, second, FRAME, AVAILABLE, 0));
            self.fail_if(JUMP | IF_GREATER, first, In(second));
            self.put(ALU64 | MOVE, second, size);
            self.sum(third, SOURCE, In(START));
            self.put(ALU64 | Operator::Add as u8, third, In(at));
            first
        };
        self.sum(destination, FRAME, Constant(i32::from(READ).cast_unsigned()));
        let helper =
            if mark == ExpressionSlot::IN_CONTEXT { SKB_LOAD_BYTES } else { PROBE_READ_KERNEL };
        self.put(CALL, RESULT, Constant(helper));
        self.put(ALU64 | MOVE, first, In(RESULT));
        self.fail_if(JUMP | IF_NOT_ZERO, first, Constant(0));
    }

    fn load_read(&mut self, to: Register, size: u8) {
        let width = match size {
            1 => 0x10,
            2 => 0x08,
            _ => 0,
        };
        self.code.push(encode(LOAD | width, to, FRAME, READ, 0));
        if size > 1 {
            self.put(TO_BIG_ENDIAN, to, Constant(8 * u32::from(size)));
        }
    }

    fn value(&mut self, operand: Operand) -> SourceOperand {
        let slot = match operand {
            Operand::Constant(constant) => return Constant(constant),
            Operand::Accumulator => return In(ACCUMULATOR),
            Operand::Index => return In(INDEX),
            Operand::Memory(word) => memory(word),
            Operand::Length => LENGTH,
        };
        self.code.push(encode(LOAD, RESULT, FRAME, slot, 0));
        In(RESULT)
    }

    fn assign(&mut self, to: Register, operand: Operand) {
        let value = self.value(operand);
        self.put(ALU32 | MOVE, to, value);
    }

    fn sum(&mut self, to: Register, left: Register, right: SourceOperand) {
        self.put(ALU64 | MOVE, to, In(left));
        self.put(ALU64 | Operator::Add as u8, to, right);
    }

    fn store(&mut self, slot: i16, from: Register) {
        self.code.push(encode(STORE, FRAME, from, slot, 0));
    }

    /// Ends with no match if the test holds.
    fn fail_if(&mut self, code: u8, left: Register, right: SourceOperand) {
        self.put(ALU64 | MOVE, RESULT, Constant(0));
        self.jump(code, left, right, JumpTarget::End);
    }

    fn go_to(&mut self, target: JumpTarget) {
        self.jump(JUMP, RESULT, Constant(0), target);
    }

    fn jump(&mut self, code: u8, left: Register, right: SourceOperand, target: JumpTarget) {
        self.jumps.push((self.code.len(), target));
        self.put(code, left, right);
    }

    fn put(&mut self, code: u8, to: Register, value: SourceOperand) {
        self.code.push(match value {
            Constant(constant) => encode(code, to, RESULT, 0, constant),
            In(from) => encode(code | FROM_REGISTER, to, from, 0, 0),
        });
    }
}
