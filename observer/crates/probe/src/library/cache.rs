//! The libraries that have been read, so that each file's probe sites are worked out once.

use std::collections::VecDeque;
use std::rc::Rc;

use observer_host::elf::{Elf, SymbolTable};
use observer_host::target_file::{FileVersion, TargetFile};
use observer_model::Api;

use super::{LibraryError, ProbePoint, ProbedLibrary};

/// A job uses a handful.
const MAX_CACHED: usize = 64;

/// The libraries met so far.
#[derive(Default)]
pub(crate) struct LibraryCache {
    known: Vec<Rc<ProbedLibrary>>,
    /// Newest first: the sites of files that were closed, so that the next job gets its probes soon.
    closed: VecDeque<(FileVersion, Api, Vec<ProbePoint>)>,
    /// Newest first. Finding that a file is useless can take long, and each exec may ask again.
    refused: VecDeque<(FileVersion, Api, Rc<LibraryError>)>,
}

impl LibraryCache {
    pub fn get(
        &mut self,
        file: TargetFile,
        api: Api,
        table: SymbolTable,
    ) -> Result<Rc<ProbedLibrary>, Rc<LibraryError>> {
        let version = file.version();
        if let Some(known) = self
            .known
            .iter()
            .find(|library| library.file().version() == version && library.api == api)
        {
            return Ok(known.clone());
        }
        if let Some((.., cause)) =
            self.refused.iter().find(|refusal| (refusal.0, refusal.1) == (version, api))
        {
            return Err(cause.clone());
        }
        if self.known.len() >= MAX_CACHED {
            self.close_unused();
        }
        let index = self.closed.iter().position(|closed| (closed.0, closed.1) == (version, api));
        let library = match index.and_then(|index| self.closed.remove(index)) {
            Some((.., points)) => Elf::read(file)
                .map(|elf| ProbedLibrary { api, points, elf: elf.into() })
                .map_err(LibraryError::from),
            None => ProbedLibrary::read(file, api, table),
        };
        let library = library.map_err(Rc::new).inspect_err(|cause| {
            if cause.is_lasting() {
                self.refused.truncate(MAX_CACHED);
                self.refused.push_front((version, api, cause.clone()));
            }
        });
        let library = Rc::new(library?);
        self.known.push(library.clone());
        Ok(library)
    }

    /// An open file keeps its disk space, and a container's mount, in use.
    pub fn close_unused(&mut self) {
        for library in self.known.extract_if(.., |library| Rc::strong_count(library) == 1) {
            self.closed.truncate(MAX_CACHED);
            self.closed.push_front((library.file().version(), library.api, library.points.clone()));
        }
    }
}
