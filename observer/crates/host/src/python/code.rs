//! A code object: its function, its file and its lines.

use observer_ebpf::{PythonFrame, stamp};
use observer_model::Frame;

use super::{Interpreter, ProcessMemory, lines};

const OBJECT_TYPE: u64 = 8;
/// Of a string and of a `bytes` alike.
const OBJECT_LENGTH: u64 = 16;
const STRING_STATE: u64 = 32;
const BYTES_CONTENT: u64 = 32;
const MAX_CHARACTERS: u64 = 512;
/// Some ten thousand lines in one function.
const MAX_TABLE_BYTES: u64 = 256 << 10;

pub struct CodeObject {
    function: String,
    file: String,
    first_line: i32,
    table: Vec<u8>,
    /// The address of its first instruction. `None` where positions are indices.
    start: Option<u64>,
}

impl CodeObject {
    /// `None` if what is there now is not the code object that the frame was running.
    pub fn read(
        interpreter: &Interpreter,
        memory: &ProcessMemory,
        frame: &PythonFrame,
    ) -> Option<Self> {
        let Interpreter { layout, objects, code_type, .. } = interpreter;
        let member = |offset| memory.member(frame.code, offset);
        member(OBJECT_TYPE).filter(|object_type| object_type == code_type)?;
        let table = member(objects.code_lines)?;
        let length =
            memory.member(table, OBJECT_LENGTH).filter(|&length| length <= MAX_TABLE_BYTES)?;
        let code = Self {
            function: text(interpreter, memory, member(objects.code_name)?)?,
            file: text(interpreter, memory, member(objects.code_file)?)?,
            first_line: member(objects.code_first_line)? as i32,
            table: memory.bytes(table.checked_add(BYTES_CONTENT)?, length as usize)?,
            start: (objects.code_instructions != 0)
                .then(|| frame.code.wrapping_add(objects.code_instructions)),
        };
        // Last, so that it also shows that the object was not freed while we read.
        let is_alive = member(0)? as u32 != 0;
        let now = stamp(&memory.value(frame.code.checked_add(layout.code_stamp)?)?);
        (is_alive && now == frame.stamp).then_some(code)
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.function.len() + self.file.len() + self.table.len()
    }

    /// `None` for the interpreter's own glue, whose instructions have no line.
    pub fn frame(&self, position: u64) -> Option<Frame> {
        let line = match self.start {
            Some(start) => {
                lines::since_3_11(&self.table, self.first_line, position.checked_sub(start)? / 2)
            }
            None => {
                lines::in_3_10(&self.table, self.first_line, (position as i32).try_into().ok()?)
            }
        };
        let line = line.filter(|&number| number > 0 && self.file != "<shim>")?;
        Some(Frame {
            function: self.function.clone(),
            file: Some(self.file.clone()),
            line: Some(line),
            module: None,
        })
    }
}

/// A `str`, which keeps one, two or four bytes for each character.
fn text(interpreter: &Interpreter, memory: &ProcessMemory, object: u64) -> Option<String> {
    let state = memory.member(object, STRING_STATE)?;
    let (width, is_compact, is_ascii) =
        ((state >> 2 & 7) as usize, state & 1 << 5 != 0, state & 1 << 6 != 0);
    if !is_compact || ![1, 2, 4].contains(&width) {
        return None;
    }
    let start =
        if is_ascii { interpreter.objects.ascii_text } else { interpreter.objects.wide_text };
    let length = memory.member(object, OBJECT_LENGTH)?.min(MAX_CHARACTERS) as usize;
    let bytes = memory.bytes(object.checked_add(start)?, length * width)?;
    let number = |unit: &[u8]| unit.iter().rfold(0, |number, &byte| number << 8 | u32::from(byte));
    Some(
        bytes
            .chunks(width)
            .map(|unit| char::from_u32(number(unit)).unwrap_or(char::REPLACEMENT_CHARACTER))
            .collect(),
    )
}
