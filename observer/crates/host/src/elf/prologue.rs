//! Where a function's frame pointer is, for when only its stack pointer is known.

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Register};

use super::Elf;

/// Compilers put other work among the pushes, but not this much.
const PROLOGUE_BYTES: usize = 128;

impl Elf {
    /// How far the frame pointer of the function at `address` is above its stack pointer. Wrong for
    /// a function that calls `alloca`, so what it leads to must be checked.
    pub fn frame_bytes(&self, address: u64) -> Option<u64> {
        let code = self.bytes_at(self.code_offset(address)?, PROLOGUE_BYTES).ok()?;
        frame_bytes(&code).filter(|_| cfg!(target_arch = "x86_64"))
    }
}

fn frame_bytes(code: &[u8]) -> Option<u64> {
    let mut bytes: Option<u64> = None;
    for step in Decoder::new(64, code, DecoderOptions::NONE) {
        match (step.code(), step.op0_register(), bytes) {
            (Code::Mov_rm64_r64 | Code::Mov_r64_rm64, Register::RBP, None)
                if step.op1_register() == Register::RSP =>
            {
                bytes = Some(0);
            }
            (Code::Push_r64, _, Some(n)) => bytes = n.checked_add(8),
            (Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32, Register::RSP, Some(n)) => {
                return n.checked_add(step.immediate(1));
            }
            // It aligns its stack, or sizes it at run time.
            (_, Register::RSP, Some(_)) => return None,
            (.., Some(_)) if step.flow_control() != FlowControl::Next => break,
            _ => {}
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_its_pushes_and_its_locals_unless_it_is_aligned() {
        // endbr64; push rbp; mov rbp, rsp; push rbx; mov ebx, edi
        let start = [0xf3, 0x0f, 0x1e, 0xfa, 0x55, 0x48, 0x89, 0xe5, 0x53, 0x89, 0xfb];
        let (sub_40, align_32) = ([0x48, 0x83, 0xec, 0x28], [0x48, 0x83, 0xe4, 0xe0]);
        let call = [0xe8, 0, 0, 0, 0];
        assert_eq!(frame_bytes(&[&start[..], &sub_40].concat()), Some(48));
        assert_eq!(frame_bytes(&[&start[..], &call, &sub_40].concat()), Some(8));
        assert_eq!(frame_bytes(&[&start[..], &align_32, &sub_40].concat()), None);
        assert_eq!(frame_bytes(&sub_40), None);
    }
}
