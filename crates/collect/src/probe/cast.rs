//! Lets the probes load from kernel memory without a helper, by way of `bpf_rdonly_cast` (Linux 6.2).
//!
//! The verifier lets a program load from the result as if it were the struct that was named, and makes a load that
//! faults give zero. The probes name one struct of plain words for every address.

use std::os::fd::{FromRawFd, OwnedFd};

use aya_obj::generated::{BPF_PSEUDO_KFUNC_CALL, bpf_attr, bpf_cmd};
use tracer_common::{CAST_BYTES, CAST_MARK};

use super::{
    btf::Btf,
    errors::kprobe_support,
    foreign::{ProgramType, Zeroed, bpf},
    instruction::*,
};

/// It is in the user API, so its members stay 64-bit counters.
const PLAIN_STRUCT: &str = "rtnl_link_stats64";

/// The BTF ids of the function and of the struct.
#[derive(Clone, Copy)]
pub(super) struct Cast {
    function: u32,
    pub to: u32,
}

impl Cast {
    pub(super) fn find(vmlinux: &Btf) -> Option<Self> {
        let function = vmlinux.function("bpf_rdonly_cast")?.id()?;
        Some(Self { function, to: vmlinux.structure(PLAIN_STRUCT)?.id()? })
    }

    /// A kernel that has the function still refuses it while its JIT is off.
    pub(super) fn works(&self) -> bool {
        let mut kinds =
            vec![ProgramType::BPF_PROG_TYPE_SCHED_CLS, ProgramType::BPF_PROG_TYPE_RAW_TRACEPOINT];
        kinds.extend(kprobe_support().is_ok().then_some(ProgramType::BPF_PROG_TYPE_KPROBE));
        kinds.into_iter().all(|kind| self.is_accepted_in(kind))
    }

    fn is_accepted_in(self, kind: ProgramType) -> bool {
        let [address, type_id, ..] = ARGUMENTS;
        let last_word = (CAST_BYTES - size_of::<u32>()) as i16;
        let code = [
            encode(ALU64 | MOVE, address, RESULT, 0, 0),
            encode(ALU64 | MOVE, type_id, RESULT, 0, self.to),
            self.call(),
            encode(LOAD, RESULT, RESULT, last_word, 0),
            encode(EXIT, RESULT, RESULT, 0, 0),
        ];
        let mut attr = bpf_attr::zeroed();
        attr.__bindgen_anon_3.prog_type = kind as u32;
        attr.__bindgen_anon_3.insn_cnt = code.len() as u32;
        attr.__bindgen_anon_3.insns = code.as_ptr() as u64;
        attr.__bindgen_anon_3.license = c"Dual MIT/GPL".as_ptr() as u64;
        // SAFETY: the pointers are to as many instructions as are counted, and to a C string. The command returns a
        // descriptor that nothing else owns.
        unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &mut attr).map(|it| OwnedFd::from_raw_fd(it)) }.is_ok()
    }

    fn call(self) -> [u8; BYTES] {
        encode(CALL, RESULT, Register(BPF_PSEUDO_KFUNC_CALL as u8), 0, self.function)
    }
}

/// Replaces the probes' marks. Without a cast no probe comes to one, and it only has to be a valid instruction.
pub(super) fn insert(object: &mut [u8], cast: Option<Cast>) {
    let mark = encode(CALL, RESULT, RESULT, 0, CAST_MARK);
    let call = cast.map_or(encode(ALU64 | MOVE, RESULT, RESULT, 0, 0), Cast::call);
    let (instructions, _) = object.as_chunks_mut();
    for instruction in instructions.iter_mut().filter(|it| **it == mark) {
        *instruction = call;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::{image::OBJECT, types};

    #[test]
    fn no_mark_is_left_and_nothing_else_changes() {
        let mark = encode(CALL, RESULT, RESULT, 0, CAST_MARK);
        let marks = OBJECT.windows(BYTES).filter(|bytes| *bytes == mark).count();
        assert!(marks > 0);
        for cast in [None, Some(Cast { function: 7, to: 8 })] {
            let mut object = OBJECT.to_vec();
            insert(&mut object, cast);
            assert!(object.windows(BYTES).all(|bytes| bytes != mark));
            let pairs = object.chunks(BYTES).zip(OBJECT.chunks(BYTES));
            assert_eq!(pairs.filter(|(new, old)| new != old).count(), marks);
        }
    }

    /// Traces work without the cast too, so no other test would notice its loss.
    #[test]
    #[ignore = "needs root: run by cargo xtask test"]
    fn a_kernel_with_the_function_takes_the_cast() -> anyhow::Result<()> {
        let vmlinux = types::of_kernel()?;
        let jit = std::fs::read_to_string("/proc/sys/net/core/bpf_jit_enable").unwrap_or_default();
        let is_offered = vmlinux.has_function("bpf_rdonly_cast") && jit.trim() != "0";
        let cast = Cast::find(&vmlinux).filter(Cast::works);
        assert_eq!(cast.is_some(), is_offered);
        assert!(cast.is_none_or(|cast| !Cast { to: cast.function, ..cast }.works()));
        Ok(())
    }
}
