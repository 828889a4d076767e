//! Looks a few types up in the kernel's BTF (`Documentation/bpf/btf.rst`).
//!
//! The kernel describes over 100,000 types and the probes need about twenty. Parsing them all, as the
//! BTF crates do, would be most of the start-up time, so this only notes where each type starts.

use std::{fs, io, iter, path::Path};

const MAGIC: u32 = 0xeb9f;
const TYPE_HEADER: usize = 12;
/// How many typedefs, or anonymous members of one struct, are followed. It ends a loop among them.
const MAX_FOLLOWED: usize = 256;

// The kinds of type.
const INT: u32 = 1;
const POINTER: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const TYPEDEF: u32 = 8;
const RESTRICT: u32 = 11;
const FUNC: u32 = 12;
const FUNC_PROTO: u32 = 13;
const VAR: u32 = 14;
const DATASEC: u32 = 15;
const DECL_TAG: u32 = 17;
const TYPE_TAG: u32 = 18;
const ENUM64: u32 = 19;

/// The types of the kernel, or of a module on top of them.
pub(super) struct Btf<'a> {
    base: Option<&'a Btf<'a>>,
    bytes: Vec<u8>,
    strings: std::ops::Range<usize>,
    /// Where each type starts.
    types: Vec<u32>,
    /// The structs, enums and functions, by kind.
    named: [Vec<Named>; 3],
}

struct Named {
    at: u32,
    /// These spare a search the look at nearly every name.
    initials: u32,
}

/// The first bytes of a name, which may end in a NUL.
fn initials(name: &[u8]) -> u32 {
    let first = name.iter().take(size_of::<u32>()).take_while(|&&byte| byte != 0);
    first.fold(0, |word, &byte| word << 8 | u32::from(byte))
}

#[derive(Clone, Copy)]
pub(super) struct Type<'a> {
    btf: &'a Btf<'a>,
    at: usize,
}

/// A member of a struct.
#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    pub bit_offset: u32,
    /// 0 unless it is a bit field.
    pub bits: u32,
    pub kind: Type<'a>,
}

/// A named member of a struct, or of any struct or union within it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub name: String,
    pub offset: usize,
}

impl Field<'_> {
    pub(super) fn offset(&self) -> u32 {
        self.bit_offset / 8
    }
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

fn shelf(kind: u32) -> Option<usize> {
    [STRUCT, ENUM, FUNC].iter().position(|&named| named == kind)
}

impl<'a> Btf<'a> {
    pub(super) fn read(path: &Path, base: Option<&'a Btf<'a>>) -> io::Result<Self> {
        let malformed = || io::Error::new(io::ErrorKind::InvalidData, "it is not well-formed BTF");
        Self::index(fs::read(path)?, base).ok_or_else(malformed)
    }

    pub(super) fn index(bytes: Vec<u8>, base: Option<&'a Btf<'a>>) -> Option<Self> {
        let header = |at| word(&bytes, at).map(|value| value as usize);
        (word(&bytes, 0)? & 0xffff == MAGIC).then_some(())?;
        let mut at = header(4)? + header(8)?;
        let end = at + header(12)?;
        let strings_at = header(4)? + header(16)?;
        let strings = strings_at..strings_at + header(20)?;
        bytes.get(strings.clone())?;
        let mut btf = Self { base, bytes, strings, types: Vec::new(), named: Default::default() };
        while at < end {
            let info = word(&btf.bytes, at + 4)?;
            let (kind, count) = (info >> 24 & 0x1f, info as usize & 0xffff);
            btf.types.push(at as u32);
            if let Some(shelf) = shelf(kind) {
                let initials = initials(btf.text(word(&btf.bytes, at)?));
                btf.named[shelf].push(Named { at: at as u32, initials });
            }
            at += TYPE_HEADER
                + match kind {
                    INT | VAR | DECL_TAG => 4,
                    ARRAY => 12,
                    STRUCT | UNION | DATASEC | ENUM64 => 12 * count,
                    ENUM | FUNC_PROTO => 8 * count,
                    _ => 0,
                };
        }
        Some(btf)
    }

    /// A module's strings and type numbers go on from where the kernel's end.
    fn text(&self, offset: u32) -> &[u8] {
        let skip = self.base.map_or(0, |base| base.strings.len());
        match ((offset as usize).checked_sub(skip), self.base) {
            (Some(own), _) => self.bytes[self.strings.clone()].get(own..).unwrap_or_default(),
            (None, base) => base.map_or(&[], |base| base.text(offset)),
        }
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        let text = self.text(offset);
        text.get(name.len()) == Some(&0) && text.starts_with(name.as_bytes())
    }

    fn by_id(&'a self, id: u32) -> Option<Type<'a>> {
        let index = (id as usize).checked_sub(1)?;
        match index.checked_sub(self.base.map_or(0, |base| base.types.len())) {
            Some(own) => Some(Type { btf: self, at: *self.types.get(own)? as usize }),
            None => self.base?.by_id(id),
        }
    }

    fn find(&'a self, kind: u32, name: &str) -> Option<Type<'a>> {
        let initials = initials(name.as_bytes());
        let alike = self.named[shelf(kind)?].iter().filter(|named| named.initials == initials);
        let mut own = alike.map(|named| Type { btf: self, at: named.at as usize });
        own.find(|found| self.is_named(found.word(0), name)).or_else(|| self.base?.find(kind, name))
    }

    pub(super) fn structure(&'a self, name: &str) -> Option<Type<'a>> {
        self.find(STRUCT, name)
    }

    /// The names and values of an enum.
    pub(super) fn enumeration(&'a self, name: &str) -> Option<Vec<(String, u32)>> {
        Some(self.find(ENUM, name)?.values())
    }

    /// The same for each of its own enums whose name ends so.
    pub(super) fn enumerations_ending(&'a self, end: &str) -> impl Iterator<Item = (String, u32)> {
        let own = shelf(ENUM).into_iter().flat_map(|shelf| &self.named[shelf]);
        let own = own.map(|named| Type { btf: self, at: named.at as usize });
        own.filter(move |found| self.name(found.word(0)).ends_with(end)).flat_map(Type::values)
    }

    fn name(&self, offset: u32) -> String {
        let text = self.text(offset).split(|&byte| byte == 0).next();
        String::from_utf8_lossy(text.unwrap_or_default()).into_owned()
    }

    pub(super) fn name_of(&self, id: u32) -> Option<String> {
        Some(self.name(self.by_id(id)?.word(0)))
    }

    /// Empty for a type that is no struct or union.
    pub(super) fn members_of(&self, id: u32) -> Vec<Member> {
        let mut found = Vec::new();
        let mut unsearched =
            Vec::from_iter(self.by_id(id).and_then(Type::bare).map(|outer| (0, outer)));
        for _ in 0..MAX_FOLLOWED {
            let Some((start, outer)) = unsearched.pop() else { break };
            for (name, field) in outer.members() {
                let offset = start + field.offset() as usize;
                found.push(Member { name: self.name(name), offset });
                unsearched.push((offset, field.kind));
            }
        }
        found
    }

    pub(super) fn function(&'a self, name: &str) -> Option<Type<'a>> {
        self.find(FUNC, name)
    }

    pub(super) fn has_function(&'a self, name: &str) -> bool {
        self.function(name).is_some()
    }

    /// Its own functions that take a pointer to this struct, each with the first such parameter's position.
    pub(super) fn functions_taking(
        &'a self,
        structure: &str,
    ) -> impl Iterator<Item = (String, usize)> {
        let own = shelf(FUNC).into_iter().flat_map(|shelf| &self.named[shelf]);
        own.filter_map(move |named| {
            let function = Type { btf: self, at: named.at as usize };
            let prototype = self.by_id(function.word(8))?;
            let mut parameters =
                prototype.items(8).map(|at| prototype.btf.by_id(prototype.word(at + 4))?.pointee());
            let is_wanted = |it: Type| it.btf.is_named(it.word(0), structure);
            let position = parameters.position(|pointee| pointee.is_some_and(is_wanted))?;
            Some((self.name(function.word(0)), position))
        })
    }

    /// The position of a function's parameter.
    pub(super) fn parameter(&'a self, function: &str, name: &str) -> Option<u32> {
        let function = self.find(FUNC, function)?;
        let prototype = function.btf.by_id(function.word(8))?;
        let position =
            prototype.items(8).position(|at| prototype.btf.is_named(prototype.word(at), name));
        position.map(|position| position as u32)
    }
}

impl<'a> Type<'a> {
    fn word(self, offset: usize) -> u32 {
        word(&self.btf.bytes, self.at + offset).unwrap_or(0)
    }

    pub(super) fn id(self) -> Option<u32> {
        let index = self.btf.types.binary_search(&(self.at as u32)).ok()?;
        Some((self.btf.base.map_or(0, |base| base.types.len()) + index + 1) as u32)
    }

    fn kind(self) -> u32 {
        self.word(4) >> 24 & 0x1f
    }

    /// Where each member, value or parameter starts.
    fn items(self, size: usize) -> impl Iterator<Item = usize> {
        (0..self.word(4) as usize & 0xffff).map(move |index| TYPE_HEADER + index * size)
    }

    fn values(self) -> Vec<(String, u32)> {
        self.items(8).map(|at| (self.btf.name(self.word(at)), self.word(at + 4))).collect()
    }

    /// Without typedefs and qualifiers.
    fn bare(self) -> Option<Self> {
        let chain = iter::successors(Some(self), |alias| alias.btf.by_id(alias.word(8)));
        chain.take(MAX_FOLLOWED).find(|it| !matches!(it.kind(), TYPEDEF..=RESTRICT | TYPE_TAG))
    }

    fn pointee(self) -> Option<Self> {
        let pointer = self.bare().filter(|it| it.kind() == POINTER)?;
        pointer.btf.by_id(pointer.word(8))?.bare()
    }

    pub(super) fn size(self) -> u32 {
        self.word(8)
    }

    /// An array's element.
    pub(super) fn element(self) -> Option<Self> {
        (self.kind() == ARRAY).then(|| self.btf.by_id(self.word(TYPE_HEADER))?.bare())?
    }

    /// A member, also of an anonymous struct or union within. The path may have dots.
    pub(super) fn field(self, path: &str) -> Option<Field<'a>> {
        let start = Field { bit_offset: 0, bits: 0, kind: self };
        path.split('.').try_fold(start, |outer, name| {
            let inner = outer.kind.member(name)?;
            Some(Field { bit_offset: outer.bit_offset.checked_add(inner.bit_offset)?, ..inner })
        })
    }

    fn member(self, name: &str) -> Option<Field<'a>> {
        let mut unsearched = vec![(0u32, self)];
        for _ in 0..MAX_FOLLOWED {
            let (start, outer) = unsearched.pop()?;
            for (own_name, field) in outer.members() {
                let bit_offset = start.checked_add(field.bit_offset)?;
                if own_name == 0 {
                    unsearched.push((bit_offset, field.kind));
                } else if outer.btf.is_named(own_name, name) {
                    return Some(Field { bit_offset, ..field });
                }
            }
        }
        None
    }

    /// A struct's or union's own, each with its name's place among the strings.
    fn members(self) -> impl Iterator<Item = (u32, Field<'a>)> {
        let has_bit_fields = self.word(4) >> 31 == 1;
        let places = self.items(12).take_while(move |_| matches!(self.kind(), STRUCT | UNION));
        places.filter_map(move |at| {
            let place = self.word(at + 8);
            let (bit_offset, bits) =
                if has_bit_fields { (place & 0xff_ffff, place >> 24) } else { (place, 0) };
            let kind = self.btf.by_id(self.word(at + 4))?.bare()?;
            Some((self.word(at), Field { bit_offset, bits, kind }))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names `a` and `b` are at 1 and 3.
    fn btf(types: &[&[u32]]) -> Btf<'static> {
        let (types, strings) = (types.concat(), b"\0a\0b\0");
        let length = 4 * types.len() as u32;
        let header = [MAGIC, 24, 0, length, length, strings.len() as u32];
        let words = header.into_iter().chain(types).flat_map(u32::to_ne_bytes);
        Btf::index(words.chain(*strings).collect(), None).unwrap()
    }

    #[test]
    fn a_member_is_found_through_a_typedef_and_an_anonymous_union() {
        let btf = btf(&[
            &[1, STRUCT << 24 | 1, 16, 0, 2, 64],
            &[0, TYPEDEF << 24, 3],
            &[0, UNION << 24 | 1, 8, 3, 4, 32],
            &[0, INT << 24, 4, 32],
        ]);
        let field = btf.structure("a").unwrap().field("b").unwrap();
        assert_eq!((field.offset(), field.kind.size()), (12, 4));
    }

    #[test]
    fn types_that_hold_themselves_have_no_member() {
        let btf = btf(&[&[1, STRUCT << 24 | 2, 8, 0, 1, 0, 3, 2, 0], &[0, TYPEDEF << 24, 2]]);
        assert!(btf.structure("a").unwrap().field("b").is_none());
    }
}
