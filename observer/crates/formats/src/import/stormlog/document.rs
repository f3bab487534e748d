//! A JSON export: a list of events, an object that holds one, or single events. It is read as a
//! stream, so its size does not matter.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufRead, Read};

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::event::EventRow;
use super::scanner::{MAX_EVENT_BYTES, MAX_SKIPPED_BYTES, RowScanner, cause, give_up};

const EVENT_LIST_KEYS: [&str; 2] = ["events", "telemetry_events"];
/// An object with more keys than this is not an event.
const MAX_KEYS: usize = 256;

/// How far the text has been read, and how much more may be before the next event.
#[derive(Default)]
struct ReadPosition {
    line: Cell<u64>,
    bytes_left: Cell<u64>,
    has_ended: Cell<bool>,
}

struct LimitedBytes<'a, B>(B, &'a ReadPosition);

impl<B: Iterator<Item = io::Result<u8>>> Read for LimitedBytes<'_, B> {
    /// serde_json takes a byte at a time in any case.
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let ReadPosition { line, bytes_left, has_ended } = self.1;
        let Some(byte) = self.0.next().transpose()? else {
            has_ended.set(true);
            return Ok(0);
        };
        bytes_left.set(bytes_left.get().checked_sub(1).ok_or_else(|| {
            let (event, rest) = (MAX_EVENT_BYTES >> 20, MAX_SKIPPED_BYTES >> 20);
            io::Error::other(format!("an event is over {event} MiB, or the rest over {rest} MiB"))
        })?);
        line.set(line.get() + u64::from(byte == b'\n'));
        into[0] = byte;
        Ok(1)
    }
}

pub(super) fn read(text: impl BufRead, scanner: &mut RowScanner) -> io::Result<()> {
    let position = ReadPosition { line: 1.into(), ..ReadPosition::default() };
    let bytes = super::non_finite::as_null(text.bytes());
    let mut json = serde_json::Deserializer::from_reader(LimitedBytes(bytes, &position));
    loop {
        position.bytes_left.set(MAX_SKIPPED_BYTES);
        // A file named .json may still hold one event on each line.
        if json.end().is_ok() || position.has_ended.get() {
            return Ok(());
        }
        let read =
            EventVisitor { scanner, position: &position, is_top: true }.deserialize(&mut json);
        read.map_err(|error| give_up(position.line.get(), cause(error)))?;
    }
}

struct EventVisitor<'a, 'b> {
    scanner: &'a mut RowScanner<'b>,
    position: &'a ReadPosition,
    is_top: bool,
}

impl<'de> DeserializeSeed<'de> for EventVisitor<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for EventVisitor<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        loop {
            self.position.bytes_left.set(MAX_EVENT_BYTES);
            let Some(event) = list.next_element::<Box<RawValue>>()? else { break };
            let row = serde_json::from_str(event.get());
            let (lines, last) = (event.get().lines().count() as u64, self.position.line.get());
            let within =
                row.as_ref().err().map_or(1, |error: &serde_json::Error| error.line() as u64);
            let line = (last + within).saturating_sub(lines);
            self.scanner.row(line, row.map_err(cause)).map_err(de::Error::custom)?;
        }
        self.position.bytes_left.set(MAX_SKIPPED_BYTES);
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let (line, mut keys, mut has_list) = (self.position.line.get(), Map::new(), false);
        while let Some(key) = object.next_key::<String>()? {
            if self.is_top && !has_list && EVENT_LIST_KEYS.contains(&&*key) {
                let (scanner, position) = (&mut *self.scanner, self.position);
                object.next_value_seed(EventVisitor { scanner, position, is_top: false })?;
                has_list = true;
            } else if has_list || keys.len() == MAX_KEYS {
                object.next_value::<IgnoredAny>()?;
            } else {
                let value: Box<RawValue> = object.next_value()?;
                let small =
                    Some(value.get()).filter(|json| json.len() as u64 <= MAX_EVENT_BYTES / 16);
                keys.extend(small.and_then(|json| Some((key, serde_json::from_str(json).ok()?))));
            }
        }
        if has_list {
            return Ok(());
        }
        let keys = Value::Object(keys);
        self.scanner
            .row(line, EventRow::deserialize(&keys).map_err(cause))
            .map_err(de::Error::custom)
    }
}
