//! Python writes `NaN` and `Infinity` into its JSON, which no other reader takes.

use std::io;

/// The same bytes, with `null` for each of those.
pub(super) fn as_null(
    bytes: impl Iterator<Item = io::Result<u8>>,
) -> impl Iterator<Item = io::Result<u8>> {
    let (mut bytes, mut pending) = (bytes.peekable(), "".bytes());
    let (mut is_quoted, mut is_escaped) = (false, false);
    std::iter::from_fn(move || {
        let byte = match pending.next().map(Ok).or_else(|| bytes.next())? {
            Ok(byte) => byte,
            error => return Some(error),
        };
        is_quoted ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        let is_start = !is_quoted
            && (matches!(byte, b'N' | b'I')
                || byte == b'-' && matches!(bytes.peek(), Some(Ok(b'I'))));
        if !is_start {
            return Some(Ok(byte));
        }
        while bytes
            .next_if(|next| next.as_ref().is_ok_and(|byte| b"aNInfity".contains(byte)))
            .is_some()
        {}
        pending = "ull".bytes();
        Some(Ok(b'n'))
    })
}
