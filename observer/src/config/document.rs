//! A TOML file's values, each of which can say where it is and what is wrong with it.
//!
//! The toml crate parses the file. Its values are read here and not through serde, because an error
//! must give the dotted key and the line, and because a label such as `1.10` must keep its digits.

use std::fmt::Display;
use std::fs::{
    File, {self},
};
use std::io::Read;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// This is a hundred times the size of a file with every key and its comments.
const MAX_FILE_BYTES: u64 = 256 << 10;
/// The most of a key or a value that a message quotes, since it must stay one readable line.
const MAX_QUOTED_BYTES: usize = 80;

pub(super) struct ConfigDocument<'a> {
    path: &'a Path,
    text: String,
}

/// A value, with the dotted key that leads to it.
#[derive(Clone)]
pub(super) struct ConfigValue<'a> {
    document: &'a ConfigDocument<'a>,
    key: String,
    value: &'a Spanned<DeValue<'a>>,
}

impl<'a> ConfigDocument<'a> {
    pub fn read(path: &'a Path) -> Result<Self, String> {
        let fail = |cause: &dyn Display| format!("cannot read {}: {cause}", path.display());
        // The kind is checked first, because opening a pipe would block, and a reload could not
        // read it again.
        match fs::metadata(path).map_err(|error| fail(&error))? {
            kind if kind.is_file() => {}
            kind if kind.is_dir() => return Err(fail(&"it is a folder; name the file in it")),
            _ => return Err(fail(&"it is a pipe, a socket or a device; name a regular file")),
        }
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| fail(&error))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(fail(&format!("it is larger than {} KiB", MAX_FILE_BYTES >> 10)));
        }
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let advice = "it is UTF-16 or another encoding that is not UTF-8; save it as UTF-8";
        Ok(Self { path, text: text.ok_or_else(|| fail(&advice))? })
    }

    /// Parses the file, and passes its top-level table to `read`.
    pub fn parse<T>(
        &self,
        read: impl FnOnce(ConfigValue) -> Result<T, String>,
    ) -> Result<T, String> {
        let table = DeTable::parse(&self.text).map_err(|error| {
            let at = error.span().map_or(0, |span| span.start);
            let line = self.text.lines().nth(self.line(at) - 1).unwrap_or_default();
            self.problem(at, &format!("{}, in `{}`", error.message(), shortened(line.trim())))
        })?;
        let value = Spanned::new(table.span(), DeValue::Table(table.into_inner()));
        read(ConfigValue { document: self, key: String::new(), value: &value })
    }

    fn line(&self, at: usize) -> usize {
        1 + self.text.bytes().take(at).filter(|&byte| byte == b'\n').count()
    }

    fn problem(&self, at: usize, cause: &str) -> String {
        format!("{}:{}: {cause}", self.path.display(), self.line(at))
    }
}

impl<'a> ConfigValue<'a> {
    pub fn problem(&self, cause: &str) -> String {
        let cause = format!("{}: {cause}", shortened(&self.key));
        self.document.problem(self.value.span().start, &cause)
    }

    fn mismatch(&self, expected: &str) -> String {
        let found = match self.value.get_ref() {
            DeValue::String(_) => "text",
            DeValue::Integer(_) | DeValue::Float(_) => "a number",
            DeValue::Boolean(_) => "true or false",
            DeValue::Datetime(_) => "a date",
            DeValue::Array(_) => "a list",
            DeValue::Table(_) => "a table",
        };
        self.problem(&format!("expected {expected}, not {found}"))
    }

    /// A table's keys and values, in the file's order.
    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>, String> {
        let table = self.value.get_ref().as_table();
        let table = table.ok_or_else(|| self.mismatch(&format!("a table, [{}]", self.key)))?;
        let dot = if self.key.is_empty() { "" } else { "." };
        let mut entries = Vec::from_iter(table.iter().map(|(name, value)| {
            let name: &str = name.get_ref();
            (name, Self { key: format!("{}{dot}{name}", self.key), value, ..*self })
        }));
        entries.sort_by_key(|(_, item)| item.value.span().start);
        Ok(entries)
    }

    /// The values of a list. A single value counts as a list of one.
    pub fn each(&self, at_most: usize) -> Result<Vec<Self>, String> {
        let Some(list) = self.value.get_ref().as_array() else { return Ok(vec![self.clone()]) };
        if list.len() > at_most {
            return Err(self.problem(&format!("it has more than {at_most} entries")));
        }
        Ok(list.iter().map(|value| Self { value, ..self.clone() }).collect())
    }

    pub fn flag(&self) -> Result<bool, String> {
        self.value.get_ref().as_bool().ok_or_else(|| self.mismatch("true or false"))
    }

    /// Passes a quoted string to an option's parser.
    pub fn text<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T, String> {
        self.value.get_ref().as_str().ok_or_else(|| self.mismatch("text in quotes"))?;
        self.scalar(parse)
    }

    /// Passes a quoted string, or a number as it was typed, to an option's parser.
    pub fn scalar<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T, String> {
        let text = match self.value.get_ref() {
            DeValue::String(text) => text.to_string(),
            DeValue::Integer(number) => number.to_string(),
            DeValue::Float(number) => number.to_string(),
            _ => return Err(self.mismatch("text in quotes or a number")),
        };
        parse(&text).map_err(|cause| self.problem(&format!("`{}`: {cause}", shortened(&text))))
    }
}

fn shortened(text: &str) -> String {
    match text.split_at(text.floor_char_boundary(MAX_QUOTED_BYTES)) {
        (whole, "") => whole.into(),
        (start, _) => format!("{start}..."),
    }
}
