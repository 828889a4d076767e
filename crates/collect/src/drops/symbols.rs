//! Resolves kernel addresses to function names, from `/proc/kallsyms`.

use std::{
    fs::File,
    io::{BufRead, BufReader},
};

use tracer_model::record::MissingProbe;

use crate::{probe::missing_probe, sysctls};

/// The reason, if `/proc/kallsyms` hides addresses from this process. It shows either all or none
/// as zero, so one symbol is enough to tell.
pub(crate) fn why_addresses_are_hidden() -> Option<MissingProbe> {
    let reason = match File::open("/proc/kallsyms") {
        Ok(file) => {
            let mut lines = BufReader::new(file).lines().map_while(Result::ok);
            let function = lines.find(|line| line.split(' ').nth(1) == Some("T"))?;
            if !Symbols::parse(function.as_bytes()).functions.is_empty() {
                return None;
            }
            match sysctls::read("kernel.kptr_restrict").as_deref() {
                Some("2") => "kernel.kptr_restrict is 2".to_owned(),
                _ => "viptrace lacks CAP_SYSLOG".to_owned(),
            }
        }
        Err(error) => format!("/proc/kallsyms cannot be read: {error}"),
    };
    Some(missing_probe("kernel addresses", &reason, "which kernel function dropped a packet"))
}

#[derive(Default)]
pub(super) struct Symbols {
    /// Each function's address, and the offset and length of its name in `names`. Sorted.
    functions: Vec<(u64, u32, u16)>,
    names: String,
}

impl Symbols {
    /// Empty if the kernel hides its addresses.
    pub(super) fn read() -> Self {
        File::open("/proc/kallsyms")
            .map(|file| Self::parse(BufReader::new(file)))
            .unwrap_or_default()
    }

    fn parse(mut text: impl BufRead) -> Self {
        let mut symbols = Self::default();
        let mut line = String::new();
        while text.read_line(&mut line).is_ok_and(|length| length > 0) {
            let mut words = line.split_ascii_whitespace();
            if let (Some(address), Some("t" | "T"), Some(name)) =
                (words.next(), words.next(), words.next())
                && let Ok(address @ 1..) = u64::from_str_radix(address, 16)
                && !name.starts_with("__pfx_")
            {
                // The compiler's suffixes, such as `.isra.0` and `.cold`, say nothing of what it does.
                let name = name.split('.').next().unwrap_or(name);
                symbols.functions.push((address, symbols.names.len() as u32, name.len() as u16));
                symbols.names.push_str(name);
            }
            line.clear();
        }
        symbols.functions.sort_unstable();
        symbols
    }

    /// The function that an address is in.
    pub(super) fn name(&self, address: u64) -> Option<&str> {
        let after = self.functions.partition_point(|&(start, ..)| start <= address);
        let &(_, at, length) = self.functions.get(after.checked_sub(1)?)?;
        self.names.get(at as usize..at as usize + usize::from(length))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_belongs_to_the_function_before_it() {
        let text = "ffff0300 t br_forward.cold\t[bridge]\nffff0100 T ip_rcv\nffff0180 d data\n";
        let symbols = Symbols::parse(text.as_bytes());
        assert_eq!(symbols.name(0xffff_0190), Some("ip_rcv"));
        assert_eq!(symbols.name(0xffff_0300), Some("br_forward"));
        assert_eq!(symbols.name(0xffff_00ff), None);
    }

    #[test]
    fn hidden_addresses_name_nothing() {
        assert_eq!(Symbols::parse(&b"0000000000000000 T ip_rcv\n"[..]).name(0xffff_0100), None);
    }
}
