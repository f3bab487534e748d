//! From an instruction's index to its line, by a code object's line table.

/// Pairs of a length in bytes and a step in lines, where -128 means no line.
pub(super) fn in_3_10(table: &[u8], first_line: i32, index: u64) -> Option<u32> {
    let (mut line, mut end) = (i64::from(first_line), 0);
    for &[length, step] in table.as_chunks().0 {
        let step = Some(step as i8).filter(|&step| step != i8::MIN);
        line += i64::from(step.unwrap_or(0));
        end += u64::from(length);
        if index < end / 2 {
            return step.and(line.try_into().ok());
        }
    }
    None
}

/// Only an entry's first byte has its top bit set. That byte holds its form and its length.
pub(super) fn since_3_11(table: &[u8], first_line: i32, index: u64) -> Option<u32> {
    let (mut line, mut end) = (i64::from(first_line), 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let step = match entry[0] >> 3 & 15 {
            0..=9 => Some(0),
            form @ 10..=12 => Some(i64::from(form - 10)),
            13 | 14 => Some(signed(&entry[1..])?),
            _ => None,
        };
        line += step.unwrap_or(0);
        end += u64::from(entry[0] & 7) + 1;
        if index < end {
            return step.and(line.try_into().ok());
        }
    }
    None
}

/// Six bits a byte, lowest first, with the sign in the lowest bit.
fn signed(bytes: &[u8]) -> Option<i64> {
    let last = bytes.iter().take(6).position(|byte| byte & 0x40 == 0)?;
    let number =
        bytes[..=last].iter().rfold(0, |number, byte| number << 6 | i64::from(byte & 0x3f));
    Some(if number & 1 == 0 { number >> 1 } else { -(number >> 1) })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn lines_go_forward_and_back_and_can_be_missing() {
        let expected = [Some(11), Some(11), None, Some(111), Some(108), None];
        let old = [4, 1, 2, 0x80, 2, 100, 2, -3i8 as u8];
        assert_eq!([0, 1, 2, 3, 4, 5].map(|position| in_3_10(&old, 10, position)), expected);
        let new = [0xd9, 4, 9, 0xf8, 0xf0, 0x48, 3, 0, 1, 1, 0xe8, 7];
        assert_eq!([0, 1, 2, 3, 4, 5].map(|position| since_3_11(&new, 10, position)), expected);
    }

    proptest! {
        #![proptest_config(observer_model::testing::seeded(512))]

        #[test]
        fn no_table_has_a_line_past_its_end(table: Vec<u8>, first_line: i32, index in 0..64u64) {
            let past = 128 * table.len() as u64 + index;
            for decode in [in_3_10, since_3_11] {
                decode(&table, first_line, index);
                prop_assert_eq!(decode(&table, first_line, past), None);
            }
        }
    }
}
