//! The probes' ELF object, patched in memory before aya loads it.

use anyhow::{Context, Result};
use object::{Object, ObjectSection};
use tracer_model::filter::Expression;
use zerocopy::IntoBytes;

use super::{cast, cast::Cast, expression};

#[cfg(target_arch = "x86_64")]
pub(super) static OBJECT: &[u8] = aya::include_bytes_aligned!("object/x86_64.bpf.o");
#[cfg(target_arch = "aarch64")]
pub(super) static OBJECT: &[u8] = aya::include_bytes_aligned!("object/aarch64.bpf.o");

/// The offset of `line_info_len` in `struct btf_ext_header` (`Documentation/bpf/btf.rst`).
const LINES_LENGTH_AT: usize = 20;

/// A copy of the object. It is kept in `u64`s, so that its ELF headers are aligned.
pub(super) struct Image(Vec<u64>);

impl Image {
    /// With the instructions that are only known at load time: the kfunc calls and the pcap expression.
    pub(super) fn completed(cast: Option<Cast>, expression: Option<&Expression>) -> Result<Self> {
        let mut image = Self(vec![0; OBJECT.len().div_ceil(size_of::<u64>())]);
        let bytes = &mut image.0.as_mut_bytes()[..OBJECT.len()];
        bytes.copy_from_slice(OBJECT);
        cast::insert(bytes, cast);
        if let Some(expression) = expression {
            expression::insert(bytes, expression)?;
        }
        Ok(image)
    }

    /// Empties the object's line info. Only the verifier's log needs it, and aya keeps room for all of a section's
    /// lines in each of its functions, which comes to 7 MB.
    pub(super) fn drop_source_lines(&mut self) -> Result<()> {
        let file = object::File::parse(self.bytes()).ok();
        let range = file.and_then(|file| file.section_by_name(".BTF.ext")?.file_range());
        let (start, _) = range.context("the probes have no section .BTF.ext")?;
        self.0.as_mut_bytes()[start as usize + LINES_LENGTH_AT..][..size_of::<u32>()].fill(0);
        Ok(())
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.0.as_bytes()[..OBJECT.len()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many records there are of functions, and of lines.
    fn records(image: &Image) -> (usize, usize) {
        let object = aya_obj::Object::parse(image.bytes()).unwrap();
        object.functions.values().fold((0, 0), |(functions, lines), it| {
            (functions + it.func_info.func_info.len(), lines + it.line_info.line_info.len())
        })
    }

    #[test]
    fn the_source_lines_go_and_the_functions_stay() {
        let mut image = Image::completed(None, None).unwrap();
        let (functions, lines) = records(&image);
        assert!(functions > 0 && lines > 0);
        image.drop_source_lines().unwrap();
        assert_eq!(records(&image), (functions, 0));
    }
}
