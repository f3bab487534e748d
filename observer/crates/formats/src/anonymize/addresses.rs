//! Finding what names a machine in free text: URLs, host names and addresses.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

/// The last part of a name with two, if it is longer than a country's two letters.
const DOMAINS: &str = "com net org edu gov mil int info biz dev app cloud tech xyz site online \
    local localdomain lan internal intranet private corp home lab cluster svc example test invalid";
/// These end the names of files and figures, though some are countries too.
const NO_DOMAINS: &str = "py pyc sh so pt pth rs cc cu cpp md gz xz lr ms ns id bin json jsonl \
    yaml yml toml txt csv log tar zst ckpt gguf onnx npy npz parquet arrow safetensors";

/// Where two begin at one place, the first wins. Each is checked further by its name.
static CANDIDATE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?x)
          (?<url> [A-Za-z][A-Za-z0-9+.-]*://[^\s"'`<>]+ )
        | (?<mac> [0-9A-Fa-f]{2} (?: [:-][0-9A-Fa-f]{2} ){5,} )
        | (?<ipv6> [0-9A-Fa-f]* : [0-9A-Fa-f]* : [0-9A-Fa-f:.]* [0-9A-Fa-f] (?: %[A-Za-z0-9]+ )? )
        | (?<login> [\w.+-]+ @ [A-Za-z][A-Za-z0-9.-]* )
        | (?<name> [A-Za-z0-9][A-Za-z0-9-]* (?: \.[A-Za-z0-9][A-Za-z0-9-]* )* ) (?<port> :[0-9]{4,5}\b | :/ )?"#;
    Regex::new(pattern).expect("the pattern is valid")
});
/// With dashes, as in a cloud's `ip-10-0-0-7`.
static IPV4: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}|(?:ip|ec2)(?:-[0-9]{1,3}){4}";
    Regex::new(pattern).expect("the pattern is valid")
});

/// In order, and with no overlap.
pub(super) fn find(text: &str) -> Vec<Range<usize>> {
    let (mut found, mut at) = (Vec::new(), 0);
    while let Some(parts) = CANDIDATE.captures_at(text, at) {
        let whole = parts.name("name").unwrap_or(parts.get_match());
        let (word, mut range) = (whole.as_str(), whole.range());
        let is_address = if parts.name("ipv6").is_some() {
            // After a colon, as in `peer:fe80::1`.
            range.start += usize::from(word.starts_with(':') && !word.starts_with("::"));
            is_ipv6(text, range.clone())
        } else if parts.name("name").is_some() {
            is_host(word, parts.name("port").is_some())
        } else {
            true
        };
        found.extend(is_address.then_some(range));
        at = whole.end();
    }
    found
}

/// `at::cuda` and `12:30:45` are none.
fn is_ipv6(text: &str, range: Range<usize>) -> bool {
    let address = text[range.clone()].split('%').next().unwrap_or_default();
    let without_port = address.rsplit_once(':').map_or(address, |halves| halves.0);
    let is_valid = |candidate: &str| {
        candidate.parse::<Ipv6Addr>().is_ok()
            || candidate.split(':').any(|group| group.parse::<Ipv4Addr>().is_ok())
    };
    (is_valid(address) || is_valid(without_port))
        && address.contains(|character: char| character.is_ascii_digit())
        && !text[range.end..].starts_with(char::is_alphanumeric)
}

fn is_host(name: &str, has_port: bool) -> bool {
    let lists =
        |list: &str, word: &str| list.split(' ').any(|listed| listed.eq_ignore_ascii_case(word));
    let (start, last) = name.rsplit_once('.').unwrap_or(("", name));
    let is_word = last.len() >= 2 && last.bytes().all(|byte| byte.is_ascii_alphabetic());
    let is_domain = is_word && (last.len() == 2 || start.contains('.') || lists(DOMAINS, last));
    let is_name = name.contains(|character: char| character.is_ascii_alphabetic())
        && !lists(NO_DOMAINS, last);
    IPV4.is_match(name) || is_name && (has_port || !start.is_empty() && is_domain)
}

/// The first label of the host in something that [`find`] found, by which it is known for short.
pub(super) fn short_name(address: &str) -> Option<&str> {
    let after_scheme = address.split_once("://").map_or(address, |halves| halves.1);
    let host = after_scheme.split('/').next()?.rsplit('@').next()?;
    host.split([':', '.'])
        .next()
        .filter(|label| label.starts_with(|character: char| character.is_ascii_alphabetic()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(observer_model::testing::seeded(256))]

        #[test]
        fn an_address_is_found_among_any_words(
            before in "[a-f0-9:./@é -]{0,16}",
            after in "[a-f0-9:./@é -]{0,16}",
            address in prop::sample::select(&["10.9.8.7", "fe80::9", "db.lab.example", "s3://x"][..]),
        ) {
            let (text, start) = (format!("{before} {address} {after}"), before.len() + 1);
            let found = find(&text);
            prop_assert!(found.contains(&(start..start + address.len())), "{found:?}");
            prop_assert!(found.windows(2).all(|pair| pair[0].end <= pair[1].start));
        }
    }
}
