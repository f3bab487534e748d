//! Decompresses a segment one block at a time. An error in one block then does not cost those
//! before it, and a segment that is still open can be told from one that is cut short.

use std::io;
use std::io::{BufRead, BufReader, ErrorKind, Read};

use zstd::stream::raw::{DParameter, Decoder, Operation};

/// 8 MiB, which admits a segment that was compressed again at any ordinary level.
const MAX_WINDOW_LOG: u32 = 23;
/// What zstd asks for next when a block has ended.
const BLOCK_HEADER_BYTES: usize = 3;

pub(crate) struct BlockDecoder<R> {
    file: BufReader<R>,
    decoder: Decoder<'static>,
    /// What the decoder asks for: the rest of the block and the next block's header. It is 0 after
    /// the end of a frame.
    wanted_bytes: usize,
    is_sealed: bool,
}

impl<R: Read> BlockDecoder<R> {
    pub fn new(file: R, is_sealed: bool) -> io::Result<Self> {
        let mut decoder = Decoder::new()?;
        decoder.set_parameter(DParameter::WindowLogMax(MAX_WINDOW_LOG))?;
        let file = BufReader::with_capacity(128 << 10, file);
        Ok(Self { file, decoder, wanted_bytes: 1, is_sealed })
    }
}

impl<R: Read> Read for BlockDecoder<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        // The decoder may have text left, which must not wait for the file.
        let mut length = 0;
        loop {
            let step = self.decoder.run_on_buffers(&self.file.buffer()[..length], into)?;
            self.file.consume(step.bytes_read);
            if step.bytes_read + step.bytes_written > 0 {
                self.wanted_bytes = step.remaining;
            }
            if step.bytes_written > 0 {
                return Ok(step.bytes_written);
            }
            let of_block = self.wanted_bytes.saturating_sub(BLOCK_HEADER_BYTES);
            let most = if of_block > 0 { of_block } else { self.wanted_bytes.max(1) };
            length = self.file.fill_buf()?.len().min(most);
            match self.wanted_bytes {
                _ if length > 0 => {}
                0 => return Ok(0),
                BLOCK_HEADER_BYTES if !self.is_sealed => return Ok(0),
                _ => return Err(ErrorKind::UnexpectedEof.into()),
            }
        }
    }
}
