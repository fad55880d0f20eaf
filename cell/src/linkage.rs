//! What the dynamic loader needs in order to start an ELF file.

use std::fs::File;
use std::path::{Path, PathBuf};

use elf::endian::AnyEndian;
use elf::{ElfStream, abi};

#[derive(Default)]
pub(crate) struct Linkage {
    /// Each is a name to search for, or a path.
    pub(crate) libraries: Vec<String>,
    /// Where the file says that they are. `$ORIGIN` stands for its own folder.
    pub(crate) search_path: Vec<String>,
    pub(crate) loader: Option<PathBuf>,
}

impl Linkage {
    /// `None` for any other file. Its tables are read whole, so it must not be one that a cell made.
    pub(crate) fn of(path: &Path) -> Option<Self> {
        let file = path.is_file().then(|| File::open(path))?.ok()?;
        let mut file = ElfStream::<AnyEndian, _>::open_stream(file).ok()?;
        let entries: Vec<_> = file.dynamic().ok()?.into_iter().flatten().collect();
        let mut linkage = Self::default();
        if let Some(section) = file.section_header_by_name(".interp").ok()?.copied() {
            let (name, _) = file.section_data(&section).ok()?;
            linkage.loader = Some(str::from_utf8(name).ok()?.trim_end_matches('\0').into());
        }
        if entries.iter().all(|entry| entry.d_tag != abi::DT_NEEDED) {
            return Some(linkage);
        }
        let section = *file.section_header_by_name(".dynstr").ok()??;
        let strings = file.section_data_as_strtab(&section).ok()?;
        for entry in entries {
            let text = || strings.get(entry.d_val().try_into().ok()?).ok();
            match entry.d_tag {
                abi::DT_NEEDED => linkage.libraries.push(text()?.to_owned()),
                abi::DT_RPATH | abi::DT_RUNPATH => {
                    linkage.search_path.extend(text()?.split(':').map(str::to_owned))
                }
                _ => {}
            }
        }
        Some(linkage)
    }

    /// Its search path, for the file at the real path `file`.
    pub(crate) fn folders(&self, file: &Path) -> impl Iterator<Item = PathBuf> {
        let origin = file.parent().unwrap_or(file).to_string_lossy().into_owned();
        let folders = self
            .search_path
            .iter()
            .map(move |it| it.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin));
        folders.map(PathBuf::from).filter(|folder| folder.is_absolute())
    }

    /// Whether the file would load other libraries if it lay elsewhere.
    pub(crate) fn depends_on_place(&self) -> bool {
        self.libraries.iter().chain(&self.search_path).any(|text| text.contains("ORIGIN"))
    }
}
