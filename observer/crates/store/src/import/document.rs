//! A JSON export: a list of events, an object that holds one, or single events. It is read as a
//! stream, so its size does not matter.

use std::cell::Cell;
use std::fmt;
use std::io::{
    BufRead, Read, {self},
};

use serde::Deserialize;
use serde::de::{
    DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor, {self},
};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::event::Row;
use super::scan::{MAX_EVENT_BYTES, MAX_SKIPPED_BYTES, Scan, cause, give_up};

const LISTS: [&str; 2] = ["events", "telemetry_events"];
/// An object with more keys than this is no event.
const MAX_KEYS: usize = 256;

/// How far the text has been read, and how much more may be before the next event.
#[derive(Default)]
struct Place {
    line: Cell<u64>,
    bytes_left: Cell<u64>,
    has_ended: Cell<bool>,
}

struct Counted<'a, B>(B, &'a Place);

impl<B: Iterator<Item = io::Result<u8>>> Read for Counted<'_, B> {
    /// serde_json takes a byte at a time in any case.
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Place { line, bytes_left, has_ended } = self.1;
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

pub(super) fn read(text: impl BufRead, scan: &mut Scan) -> io::Result<()> {
    let place = Place { line: 1.into(), ..Place::default() };
    let bytes = super::non_finite::as_null(text.bytes());
    let mut json = serde_json::Deserializer::from_reader(Counted(bytes, &place));
    loop {
        place.bytes_left.set(MAX_SKIPPED_BYTES);
        // A file named .json may hold one event to a line all the same.
        if json.end().is_ok() || place.has_ended.get() {
            return Ok(());
        }
        let read = Events { scan, place: &place, is_top: true }.deserialize(&mut json);
        read.map_err(|error| give_up(place.line.get(), cause(error)))?;
    }
}

struct Events<'a, 'b> {
    scan: &'a mut Scan<'b>,
    place: &'a Place,
    is_top: bool,
}

impl<'de> DeserializeSeed<'de> for Events<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Events<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        loop {
            self.place.bytes_left.set(MAX_EVENT_BYTES);
            let Some(event) = list.next_element::<Box<RawValue>>()? else { break };
            let row = serde_json::from_str(event.get());
            let (lines, last) = (event.get().lines().count() as u64, self.place.line.get());
            let within = row.as_ref().err().map_or(1, |it: &serde_json::Error| it.line() as u64);
            let line = (last + within).saturating_sub(lines);
            self.scan.row(line, row.map_err(cause)).map_err(de::Error::custom)?;
        }
        self.place.bytes_left.set(MAX_SKIPPED_BYTES);
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let (line, mut keys, mut has_list) = (self.place.line.get(), Map::new(), false);
        while let Some(key) = object.next_key::<String>()? {
            if self.is_top && !has_list && LISTS.contains(&&*key) {
                let (scan, place) = (&mut *self.scan, self.place);
                object.next_value_seed(Events { scan, place, is_top: false })?;
                has_list = true;
            } else if has_list || keys.len() == MAX_KEYS {
                object.next_value::<IgnoredAny>()?;
            } else {
                let value: Box<RawValue> = object.next_value()?;
                let small = Some(value.get()).filter(|it| it.len() as u64 <= MAX_EVENT_BYTES / 16);
                keys.extend(small.and_then(|it| Some((key, serde_json::from_str(it).ok()?))));
            }
        }
        if has_list {
            return Ok(());
        }
        let keys = Value::Object(keys);
        self.scan.row(line, Row::deserialize(&keys).map_err(cause)).map_err(de::Error::custom)
    }
}
