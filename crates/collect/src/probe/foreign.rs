//! Reads third-party BPF programs and maps with `bpf(2)`. Nothing here attaches to one, or writes to one.
//!
//! aya has no call for most of this: it queries only TCX for its programs, reads no BTF by its id, and opens maps for
//! writing.

use std::{
    ffi::CString,
    io,
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

pub(crate) use aya_obj::generated::{bpf_attach_type as AttachType, bpf_prog_type as ProgramType};
use aya_obj::generated::{bpf_attr, bpf_btf_info, bpf_cmd, bpf_map_info, bpf_prog_info};
use tracer_model::{
    bounded_map::BoundedMap,
    net::IfIndex,
    record::{BpfProgram, Hook},
};

use super::btf::{Btf, Member};
use crate::event::text;

pub(super) const OWN_PREFIX: &str = "viptrace_";
/// The kernel keeps this much of a program's name.
const SHORT_NAME: usize = 15;
/// No hook takes more programs.
const MAX_ATTACHED: usize = 64;
const MAX_NAMES: usize = 4096;
const BPF_F_RDONLY: u32 = 1 << 3;

/// A struct of the kernel's user API.
///
/// # Safety
/// Zeros, and whatever else the kernel writes to it, are a value.
pub(super) unsafe trait Zeroed: Sized {
    fn zeroed() -> Self {
        // SAFETY: the trait promises it.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! zeroed {
    ($($name:ty),+) => {$(
        // SAFETY: it holds nothing but integers.
        unsafe impl Zeroed for $name {}
    )+};
}
zeroed!(bpf_attr, bpf_btf_info, bpf_map_info, bpf_prog_info);

/// # Safety
/// Each pointer in `attr` that the command uses is valid for the size that the command takes it to have.
pub(super) unsafe fn bpf(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<i32> {
    // SAFETY: `attr` has the size that is given, and the caller vouches for what it points to.
    match unsafe {
        libc::syscall(libc::SYS_bpf, command as i32, &raw mut *attr, size_of::<bpf_attr>())
    } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

/// # Safety
/// `command` is one of the `BPF_*_GET_FD_BY_ID` commands.
unsafe fn open_by_id(command: bpf_cmd, id: u32) -> io::Result<OwnedFd> {
    let mut attr = bpf_attr::zeroed();
    attr.__bindgen_anon_6.__bindgen_anon_1.start_id = id;
    // SAFETY: these commands take no pointer, and return a descriptor that nothing else owns.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, &mut attr)?)) }
}

/// `BPF_OBJ_GET_INFO_BY_FD`, with the buffers that `prepare` sets. The kernel wants zeros in padding too, which moving
/// a struct may lose.
///
/// # Safety
/// Each pointer that `prepare` sets is valid for the count that goes with it.
unsafe fn describe<T: Zeroed>(object: BorrowedFd, prepare: impl FnOnce(&mut T)) -> io::Result<T> {
    let mut info = MaybeUninit::<T>::zeroed();
    // SAFETY: zeros are a `T`.
    prepare(unsafe { info.assume_init_mut() });
    let mut attr = bpf_attr::zeroed();
    attr.info.bpf_fd = object.as_raw_fd() as u32;
    (attr.info.info, attr.info.info_len) = (info.as_mut_ptr() as u64, size_of::<T>() as u32);
    // SAFETY: `attr` points at `info` with its true size, and the caller vouches for the rest. Whatever the kernel
    // writes there is a `T`.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attr).map(|_| info.assume_init()) }
}

fn summary<T: Zeroed>(object: BorrowedFd) -> io::Result<T> {
    // SAFETY: no pointer is set.
    unsafe { describe(object, |_| ()) }
}

/// How often the kernel has skipped a program because another was running. A kernel that does not count says 0.
pub(super) fn recursion_misses(program: BorrowedFd) -> u64 {
    summary::<bpf_prog_info>(program).map_or(0, |info| info.recursion_misses)
}

fn read_btf(id: u32) -> Option<Btf<'static>> {
    // SAFETY: the command gets a descriptor by an id.
    let object = unsafe { open_by_id(bpf_cmd::BPF_BTF_GET_FD_BY_ID, id) }.ok()?;
    let btf_size = summary::<bpf_btf_info>(object.as_fd()).ok()?.btf_size;
    let mut bytes = vec![0u8; btf_size as usize];
    let wanted =
        |info: &mut bpf_btf_info| (info.btf, info.btf_size) = (bytes.as_mut_ptr() as u64, btf_size);
    // SAFETY: the one pointer is to as many bytes as it says.
    unsafe { describe(object.as_fd(), wanted) }.ok()?;
    Btf::index(bytes, None)
}

/// The ids of the programs at an interface's hook, in order. A kernel that lacks the hook has none.
pub(crate) fn attached_to_link(link: IfIndex, hook: AttachType) -> Vec<u32> {
    attached(link.get(), hook)
}

/// The same for a cgroup's own programs, without those that it inherits.
pub(crate) fn attached_to_cgroup(cgroup: BorrowedFd, hook: AttachType) -> Vec<u32> {
    attached(cgroup.as_raw_fd() as u32, hook)
}

fn attached(target: u32, hook: AttachType) -> Vec<u32> {
    let mut ids = [0u32; MAX_ATTACHED];
    let mut attr = bpf_attr::zeroed();
    attr.query.__bindgen_anon_1.target_fd = target;
    attr.query.__bindgen_anon_2.count = MAX_ATTACHED as u32;
    (attr.query.attach_type, attr.query.prog_ids) = (hook as u32, ids.as_mut_ptr() as u64);
    // SAFETY: the one pointer is to as many ids as it says.
    let _ = unsafe { bpf(bpf_cmd::BPF_PROG_QUERY, &mut attr) };
    ids.into_iter().take_while(|id| *id != 0).collect()
}

/// The kinds of third-party BPF programs that the machine has loaded.
#[derive(Default)]
pub(crate) struct LoadedKinds {
    last_id: u32,
    kinds: Vec<u32>,
}

impl LoadedKinds {
    /// Looks at the programs that are new since the last call.
    pub(crate) fn refresh(&mut self) {
        while let Some(id) = next_program(self.last_id) {
            self.last_id = id;
            if let Some((_, info)) = open_program(id)
                && !short_name(&info).starts_with(OWN_PREFIX)
                && !self.kinds.contains(&info.type_)
            {
                self.kinds.push(info.type_);
            }
        }
    }

    pub(crate) fn has(&self, kind: ProgramType) -> bool {
        self.kinds.contains(&(kind as u32))
    }
}

fn next_program(after: u32) -> Option<u32> {
    let mut attr = bpf_attr::zeroed();
    attr.__bindgen_anon_6.__bindgen_anon_1.start_id = after;
    // SAFETY: the command takes no pointer, and the field that it writes is an integer.
    unsafe {
        bpf(bpf_cmd::BPF_PROG_GET_NEXT_ID, &mut attr).ok().map(|_| attr.__bindgen_anon_6.next_id)
    }
}

fn open_program(id: u32) -> Option<(OwnedFd, bpf_prog_info)> {
    // SAFETY: the command gets a descriptor by an id.
    let program = unsafe { open_by_id(bpf_cmd::BPF_PROG_GET_FD_BY_ID, id) }.ok()?;
    let info = summary(program.as_fd()).ok()?;
    Some((program, info))
}

fn short_name(info: &bpf_prog_info) -> String {
    text(&info.name.map(|letter| letter.to_ne_bytes()[0]))
}

/// The full names of programs. The kernel cuts a name short, and the rest is in the program's BTF.
#[derive(Default)]
pub(crate) struct ProgramNames {
    by_id: BoundedMap<u32, Option<String>, MAX_NAMES>,
    /// By the short name and the hash of the instructions, which every pod's copy of a program shares.
    full_names: BoundedMap<(String, [u8; 8]), String, MAX_NAMES>,
}

impl ProgramNames {
    /// `None` for viptrace's own programs, and for one that is gone.
    pub(crate) fn program(&mut self, id: u32, hook: Hook) -> Option<BpfProgram> {
        if self.by_id.get(&id).is_none() {
            let name = self.read(id).filter(|name| !name.starts_with(OWN_PREFIX));
            self.by_id.insert(id, name);
        }
        Some(BpfProgram { name: self.by_id.peek(&id)?.clone()?, id, hook })
    }

    fn read(&mut self, id: u32) -> Option<String> {
        let (program, info) = open_program(id)?;
        let short = short_name(&info);
        if short.starts_with(OWN_PREFIX) || (1..SHORT_NAME).contains(&short.len()) {
            return Some(short);
        }
        let full_name = self.full_names.get_or_insert((short.clone(), info.tag), || {
            let named =
                main_function(program.as_fd(), &info).filter(|name| name.starts_with(&short));
            named.unwrap_or(if short.is_empty() { "unnamed".to_owned() } else { short })
        });
        Some(full_name.clone())
    }
}

fn main_function(program: BorrowedFd, info: &bpf_prog_info) -> Option<String> {
    // A `bpf_func_info` is the offset of the function's first instruction, and its BTF type.
    let mut first = [0u32; 2];
    let wanted = |info: &mut bpf_prog_info| {
        (info.func_info, info.nr_func_info) = (first.as_mut_ptr() as u64, 1);
        info.func_info_rec_size = size_of_val(&first) as u32;
    };
    // SAFETY: the one pointer is to one record, of the size that it says.
    unsafe { describe(program, wanted) }.ok()?;
    read_btf(info.btf_id)?.name_of(first[1])
}

/// A pinned map, opened for reading only.
pub(crate) struct PinnedMap {
    map: OwnedFd,
    info: bpf_map_info,
}

/// The size and the members of a map's key or value.
pub(crate) struct MapTypeLayout {
    pub size: usize,
    /// Empty unless the map's BTF describes it as a struct.
    pub members: Vec<Member>,
}

impl PinnedMap {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        let mut attr = bpf_attr::zeroed();
        attr.__bindgen_anon_4.pathname = path.as_ptr() as u64;
        attr.__bindgen_anon_4.file_flags = BPF_F_RDONLY;
        // SAFETY: the one pointer is to a C string, and nothing else owns the descriptor that comes back.
        let map = unsafe { OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_OBJ_GET, &mut attr)?) };
        Ok(Self { info: summary(map.as_fd())?, map })
    }

    pub(crate) fn id(&self) -> u32 {
        self.info.id
    }

    /// Whether it is a hash table or an LPM trie. A per-CPU map would return a value for each CPU.
    fn has_one_value_per_key(&self) -> bool {
        use aya_obj::generated::bpf_map_type::{
            BPF_MAP_TYPE_HASH, BPF_MAP_TYPE_LPM_TRIE, BPF_MAP_TYPE_LRU_HASH,
        };
        [BPF_MAP_TYPE_HASH, BPF_MAP_TYPE_LRU_HASH, BPF_MAP_TYPE_LPM_TRIE]
            .map(|kind| kind as u32)
            .contains(&self.info.type_)
    }

    /// Of the key and of the value. `None` for a map that [`Self::get`] cannot read.
    pub(crate) fn shapes(&self) -> Option<[MapTypeLayout; 2]> {
        let (info, btf) = (&self.info, read_btf(self.info.btf_id));
        let shape = |size: u32, id| MapTypeLayout {
            size: size as usize,
            members: btf.as_ref().map(|btf| btf.members_of(id)).unwrap_or_default(),
        };
        let shapes = [
            shape(info.key_size, info.btf_key_type_id),
            shape(info.value_size, info.btf_value_type_id),
        ];
        Some(shapes).filter(|_| self.has_one_value_per_key())
    }

    pub(crate) fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        if !self.has_one_value_per_key() || key.len() != self.info.key_size as usize {
            return None;
        }
        let mut value = vec![0u8; self.info.value_size as usize];
        let mut attr = bpf_attr::zeroed();
        attr.__bindgen_anon_2.map_fd = self.map.as_raw_fd() as u32;
        attr.__bindgen_anon_2.key = key.as_ptr() as u64;
        attr.__bindgen_anon_2.__bindgen_anon_1.value = value.as_mut_ptr() as u64;
        // SAFETY: the key and the value have the map's own sizes, and a map of these types writes one value.
        unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_ELEM, &mut attr) }.ok()?;
        Some(value)
    }
}
