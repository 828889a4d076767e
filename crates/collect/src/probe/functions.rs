//! `--probe`: kprobes on the kernel functions that the user chooses, found in BTF by their `sk_buff` parameter.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use aya::{Ebpf, programs::KProbe};
use tracer_model::{filter::UsageError, record::MissingProbe};
use wildmatch::WildMatch;

use super::{
    errors::{brief, kprobe_support},
    modules::loaded_modules,
    programs,
    site::missing_probe,
    types,
};

/// The kernel takes a while to remove each kprobe, and all of them slow every packet.
const MAX_FUNCTIONS: usize = 256;
/// Both architectures pass at least this many arguments in registers.
const POSITIONS: usize = 6;

/// Each function's name, and the position of its packet among its arguments.
pub(crate) struct Functions(BTreeMap<String, usize>);

impl Functions {
    pub(crate) fn matching(globs: &[String]) -> Result<Self> {
        let mut chosen = BTreeMap::new();
        if globs.is_empty() {
            return Ok(Self(chosen));
        }
        let kernel = types::of_kernel()?;
        let mut all: Vec<_> = kernel.functions_taking("sk_buff").collect();
        for module in loaded_modules().iter().filter_map(|name| types::of_module(name, &kernel)) {
            all.extend(module.functions_taking("sk_buff"));
        }
        for glob in globs {
            let pattern = WildMatch::new(glob.trim());
            let found: Vec<_> =
                all.iter().filter(|(name, at)| *at < POSITIONS && pattern.matches(name)).collect();
            ensure!(
                !found.is_empty(),
                UsageError(format!(
                    "no function of the kernel or of a loaded module is called {glob:?} and takes an sk_buff; try a \
                     pattern, such as 'ip_forward*'"
                ))
            );
            chosen.extend(found.into_iter().cloned());
        }
        ensure!(
            chosen.len() <= MAX_FUNCTIONS,
            UsageError(format!(
                "--probe matches {} functions, and the limit is {MAX_FUNCTIONS}; give a narrower pattern",
                chosen.len()
            ))
        );
        kprobe_support()
            .map_err(|error| anyhow!("{error}, so --probe cannot work; --stack does"))?;
        Ok(Self(chosen))
    }

    /// Returns each function's name, or why it has no probe. The compiler may have inlined or renamed it.
    pub(super) fn attach(self, ebpf: &mut Ebpf) -> Result<Vec<Result<String, MissingProbe>>> {
        let mut outcomes = Vec::new();
        for (function, position) in self.0 {
            let program = programs::find(ebpf, &format!("viptrace_arg{position}"))?;
            let attached = programs::load(program)
                .and_then(|()| <&mut KProbe>::try_from(program)?.attach(&function, 0));
            let hides = format!("calls of {function}");
            let attached =
                attached.map_err(|error| missing_probe(&function, &brief(&error), &hides));
            outcomes.push(attached.map(|_| function));
        }
        Ok(outcomes)
    }
}
