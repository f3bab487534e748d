//! The files that `report` and `export` write.

use std::fs;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use super::Error;

/// A larger file is not a page or a figure of ours.
const MAX_OWN_BYTES: u64 = 256 << 20;

/// Of a regular file, as far as one of ours could go.
pub(super) fn contents(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = path.is_file().then(|| fs::File::open(path))?.ok()?;
    file.take(MAX_OWN_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
}

/// For a file whose name the user did not give: it may replace only what we wrote ourselves.
pub(super) fn refuse_users_file(path: &Path, is_ours: impl Fn(&[u8]) -> bool) -> Result<(), Error> {
    if path.symlink_metadata().is_err() || contents(path).is_some_and(|bytes| is_ours(&bytes)) {
        return Ok(());
    }
    Err(Error::Input(format!(
        "{} would be overwritten, and is not as we wrote it; move it, or choose another --out",
        path.display()
    )))
}

/// Makes or replaces a file in one step, so that a failure leaves what was there.
pub(super) fn write_file(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Error> {
    let attempt = || {
        // Such as /dev/stdout, which is written to and not replaced.
        if path.symlink_metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return buffered(fs::File::create(path)?, write);
        }
        path.parent().map(fs::create_dir_all).transpose()?;
        let draft = path.with_added_extension(format!("{}.tmp", std::process::id()));
        let written =
            buffered(fs::File::create_new(&draft)?, write).and_then(|()| fs::rename(&draft, path));
        written.inspect_err(|_| _ = fs::remove_file(&draft))
    };
    Ok(attempt().map_err(|cause| observer_store::WriteError::Write { path: path.into(), cause })?)
}

fn buffered(
    file: fs::File,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut out = BufWriter::new(file);
    write(&mut out).and_then(|()| out.flush())
}
