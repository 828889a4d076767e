//! Installs what a command needs and the machine lacks.

pub mod apt;
pub mod linker;
pub mod rust_src;

use anyhow::Result;

pub fn everything() -> Result<()> {
    linker::ensure()?;
    linker::objcopy()?;
    rust_src::ensure()?;
    eprintln!("setup: everything is installed");
    Ok(())
}
