//! The bearer token that a scrape must show, where one is set.

use std::os::unix::ffi::OsStrExt;
use std::{env, io};

use hyper::header::HeaderValue;
use sha2::{Digest, Sha256};

/// A variable, since every user of the host can read an option.
const VARIABLE: &str = "STORMLOG_METRICS_TOKEN";
const SCHEME: &[u8] = b"bearer ";

/// Its digest, so that the time of a comparison tells nothing of the token.
pub(super) struct Token([u8; 32]);

impl Token {
    /// A blank one is a mistake, which must not open the port to everybody.
    pub fn from_environment() -> io::Result<Option<Self>> {
        match env::var_os(VARIABLE).as_ref().map(|text| text.as_bytes().trim_ascii()) {
            Some([]) => Err(io::Error::other(format!("{VARIABLE} is blank; set or unset it"))),
            token => Ok(token.map(|token| Self(Sha256::digest(token).into()))),
        }
    }

    pub fn is_in(&self, authorization: Option<&HeaderValue>) -> bool {
        let parts =
            authorization.and_then(|header| header.as_bytes().split_at_checked(SCHEME.len()));
        parts.is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case(SCHEME) && Sha256::digest(token.trim_ascii())[..] == self.0
        })
    }
}
