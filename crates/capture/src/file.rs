//! Opens and creates files.

use std::{
    fs::{self, File, OpenOptions, TryLockError},
    io::{self, Read},
    path::Path,
};

use flate2::read::MultiGzDecoder;

use super::{block::SECTION, frames::is_pcap};

const GZIP: &[u8] = b"\x1f\x8b";

/// Refuses a path where a file would be overwritten, unless forced. A pipe or a device loses nothing.
pub fn check_free(path: &Path, force: bool) -> io::Result<()> {
    let problem = match fs::metadata(path) {
        Ok(found) if found.is_dir() => "is a directory; name a file in it",
        Ok(found) if found.is_file() && !force => {
            "exists; give another name, or --force to overwrite it"
        }
        _ => return Ok(()),
    };
    Err(io::Error::new(io::ErrorKind::AlreadyExists, format!("{} {problem}", path.display())))
}

/// Creates a file that only its owner can read, and that no other viptrace can write while it is open. Errors name the path.
pub fn create(path: &Path, force: bool) -> io::Result<File> {
    check_free(path, force)?;
    let mut options = OpenOptions::new();
    match fs::metadata(path) {
        Ok(found) if !found.is_file() => options.write(true),
        _ if force => options.write(true).create(true).truncate(false),
        _ => options.write(true).create_new(true),
    };
    open_private(&mut options, path).and_then(claim).map_err(|error| {
        io::Error::new(error.kind(), format!("cannot create {}: {error}", path.display()))
    })
}

/// Locks and empties a regular file. Some file systems have no locks.
fn claim(file: File) -> io::Result<File> {
    if file.metadata()?.is_file() {
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(io::Error::new(
                io::ErrorKind::ResourceBusy,
                "another viptrace is writing it; give another name",
            ));
        }
        file.set_len(0)?;
    }
    Ok(file)
}

#[cfg(unix)]
fn open_private(options: &mut OpenOptions, path: &Path) -> io::Result<File> {
    use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
    const OWNER_ONLY: u32 = 0o600;
    let existed = path.is_file();
    let file = options.mode(OWNER_ONLY).open(path)?;
    if existed {
        file.set_permissions(fs::Permissions::from_mode(OWNER_ONLY))?;
    }
    Ok(file)
}

#[cfg(not(unix))]
fn open_private(options: &mut OpenOptions, path: &Path) -> io::Result<File> {
    options.open(path)
}

/// Whether a regular file starts as pcapng, pcap or gzip does.
pub fn is_capture(path: &Path) -> bool {
    let mut magic = [0; 4];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && (magic == SECTION.to_le_bytes() || is_pcap(&magic) || magic.starts_with(GZIP))
}

/// The input's bytes, decompressed if they are gzip's. DEFLATE packs no more than 1,032 to 1, which a
/// transfer of zeros comes close to, and nothing is held in memory. So the ratio has no limit of its own.
pub(super) fn unpack(mut input: Box<dyn Read + Send>) -> io::Result<Box<dyn Read + Send>> {
    let mut magic = Vec::new();
    input.by_ref().take(GZIP.len() as u64).read_to_end(&mut magic)?;
    let is_gzip = magic == GZIP;
    let whole = io::Cursor::new(magic).chain(input);
    Ok(if is_gzip { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) })
}
