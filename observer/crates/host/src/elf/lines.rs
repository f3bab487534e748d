//! Source lines, from a file's debug information.

use gimli::{Dwarf, EndianSlice, LittleEndian};
use object::{LittleEndian as Le, elf};

use super::Elf;

/// The sections are read whole, and must not double our memory. A user's own program mostly fits.
const MAX_DEBUG_BYTES: u64 = 8 << 20;
const NEEDED: [&str; 9] = [
    ".debug_abbrev",
    ".debug_addr",
    ".debug_info",
    ".debug_line",
    ".debug_line_str",
    ".debug_ranges",
    ".debug_rnglists",
    ".debug_str",
    ".debug_str_offsets",
];

impl Elf {
    /// The file and line of each address. `None` without usable debug information.
    pub fn lines_at(&self, addresses: &[u64]) -> Option<Vec<Option<(String, u32)>>> {
        let names = self.sections.get(usize::from(self.section_names))?;
        let names = self
            .bytes_at(names.sh_offset.get(Le), names.sh_size.get(Le).min(65536) as usize)
            .ok()?;
        let mut left = MAX_DEBUG_BYTES;
        let mut sections = Vec::new();
        for section in &self.sections {
            let name =
                names.get(section.sh_name.get(Le) as usize..)?.split(|&byte| byte == 0).next()?;
            let Some(name) = NEEDED.into_iter().find(|needed| needed.as_bytes() == name) else {
                continue;
            };
            let is_plain = !section.sh_flags.get(Le).contains(elf::SHF_COMPRESSED);
            left = left.checked_sub(section.sh_size.get(Le)).filter(|_| is_plain)?;
            sections.push((name, section));
        }
        let read = |(name, header): (_, &elf::SectionHeader64<Le>)| {
            Some((
                name,
                self.bytes_at(header.sh_offset.get(Le), header.sh_size.get(Le) as usize).ok()?,
            ))
        };
        let sections: Vec<_> = sections.into_iter().map(read).collect::<Option<_>>()?;
        let dwarf = Dwarf::load(|id| {
            let bytes = sections
                .iter()
                .find(|(name, _)| *name == id.name())
                .map_or(&[][..], |section| &section.1);
            Ok::<_, ()>(EndianSlice::new(bytes, LittleEndian))
        });
        let context = addr2line::Context::from_dwarf(dwarf.ok()?).ok()?;
        let line = |&address: &u64| {
            // Inlined code from a system's or a toolkit's header is blamed on the line that used it.
            let mut frames = context.find_frames(address).skip_all_loads().ok()?;
            let locations =
                std::iter::from_fn(|| frames.next().ok()?).filter_map(|frame| frame.location);
            let mut places =
                locations.filter_map(|location| Some((location.file?.to_owned(), location.line?)));
            let innermost = places.next()?;
            let is_own = |(file, _): &(String, u32)| !file.contains("/include/");
            Some(if is_own(&innermost) {
                innermost
            } else {
                places.find(is_own).unwrap_or(innermost)
            })
        };
        Some(addresses.iter().map(line).collect())
    }
}
