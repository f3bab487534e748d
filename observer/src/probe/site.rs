//! Where in a function to put its probe.
//!
//! The kernel emulates a few instructions and single-steps the rest, which takes a second trap and
//! costs ten times as much. A site past the entry is safe only if every call passes it exactly once,
//! with its arguments and its stack as they were at entry.

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, OpAccess,
    Register,
};

/// How much of a function is searched for jumps back into its first instructions. A longer one is
/// probed at its entry.
pub(super) const MAX_FUNCTION_BYTES: usize = 65536;
/// Real prologues reach a cheap site by their second instruction.
const MAX_SKIPPED: usize = 4;
/// The only prefix with which the kernel emulates a push.
const REX_B: u8 = 0x41;
const PRESERVED: [Register; 8] = {
    use Register::*;
    [RDI, RSI, RDX, RCX, R8, R9, RSP, RBP]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Site {
    /// From the function's entry.
    pub offset: u64,
    pub emulated: bool,
}

const STEPPED_ENTRY: Site = Site { offset: 0, emulated: false };

/// `code` is the whole function, or its first [`MAX_FUNCTION_BYTES`].
pub(super) fn choose(code: &[u8]) -> Site {
    if cfg!(target_arch = "x86_64") { choose_x86(code) } else { STEPPED_ENTRY }
}

fn choose_x86(code: &[u8]) -> Site {
    let instructions = || Decoder::new(64, code, DecoderOptions::NONE).into_iter();
    for instruction in instructions().take(MAX_SKIPPED + 1) {
        let offset = instruction.ip();
        if is_emulated(&instruction, code[offset as usize]) {
            let passed_once = || {
                code.len() < MAX_FUNCTION_BYTES
                    && !instructions().any(|it| (1..=offset).contains(&it.near_branch_target()))
            };
            return if offset == 0 || passed_once() {
                Site { offset, emulated: true }
            } else {
                STEPPED_ENTRY
            };
        }
        if !is_harmless(&instruction) {
            break;
        }
    }
    STEPPED_ENTRY
}

/// Only the forms without prefixes, which every kernel since 4.15 emulates.
fn is_emulated(instruction: &Instruction, first_byte: u8) -> bool {
    match instruction.code() {
        Code::Push_r64 => instruction.len() == 1 + usize::from(first_byte == REX_B),
        Code::Nopd => instruction.len() == 1,
        Code::Jmp_rel32_64 | Code::Call_rel32_64 => instruction.len() == 5,
        _ if instruction.is_jmp_short() || instruction.is_jcc_short() => instruction.len() == 2,
        _ => instruction.is_jcc_near() && instruction.len() == 6,
    }
}

/// Whether the call looks the same after this instruction as before it.
fn is_harmless(instruction: &Instruction) -> bool {
    let writes =
        |access| !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess);
    let mut factory = InstructionInfoFactory::new();
    let info = factory.info(instruction);
    instruction.flow_control() == FlowControl::Next
        && !info.used_memory().iter().any(|memory| writes(memory.access()))
        && !(info.used_registers().iter())
            .any(|it| writes(it.access()) && PRESERVED.contains(&it.register().full_register()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fuzz::Damage;

    const CMP: &[u8] = &[0x81, 0x3d, 1, 2, 3, 0, 0, 0xba, 0x1c, 0x32];
    const ENDBR: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const LOAD_RAX: &[u8] = &[0x48, 0x8b, 0x05, 1, 2, 3, 0];
    const JE: &[u8] = &[0x74, 0x06];
    const PUSH_RBP: &[u8] = &[0x55];
    const PUSH_R14: &[u8] = &[0x41, 0x56];
    const SUB_RSP: &[u8] = &[0x48, 0x83, 0xec, 0x18];
    const ZERO_ESI: &[u8] = &[0x31, 0xf6];
    const SET_DL: &[u8] = &[0xb2, 0x01];
    const STORE_STACK: &[u8] = &[0x48, 0x89, 0x44, 0x24, 0x08];
    const JUMP_RAX: &[u8] = &[0xff, 0xe0];
    const RET: &[u8] = &[0xc3];
    const HARMLESS: [&[u8]; 3] = [CMP, ENDBR, LOAD_RAX];
    const EMULATED: [&[u8]; 2] = [PUSH_RBP, PUSH_R14];
    const HARMFUL: [&[u8]; 6] = [SUB_RSP, ZERO_ESI, SET_DL, STORE_STACK, JUMP_RAX, RET];

    fn cheap_at(offset: u64) -> Site {
        Site { offset, emulated: true }
    }

    #[test]
    fn the_vendors_prologues_get_their_cheap_sites() {
        assert_eq!(choose_x86(&[CMP, JE, JUMP_RAX].concat()), cheap_at(10));
        assert_eq!(choose_x86(&[PUSH_RBP, RET].concat()), cheap_at(0));
        assert_eq!(choose_x86(&[ENDBR, PUSH_RBP].concat()), cheap_at(4));
        assert_eq!(choose_x86(&[LOAD_RAX, PUSH_R14].concat()), cheap_at(7));
    }

    #[test]
    fn a_push_with_a_needless_prefix_is_not_cheap() {
        assert_eq!(choose_x86(&[0x4d, 0x53, 0xc3]), STEPPED_ENTRY);
    }

    #[test]
    fn a_loop_back_to_the_site_keeps_the_probe_at_the_entry() {
        let jump_back_to_cmp = &[0x74, 0xf4];
        assert_eq!(choose_x86(&[ENDBR, CMP, jump_back_to_cmp, RET].concat()), STEPPED_ENTRY);
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn only_harmless_instructions_are_skipped(
            parts in prop::collection::vec(prop::sample::select([&HARMLESS[..], &EMULATED, &HARMFUL].concat()), 1..8)
        ) {
            let skipped = parts.iter().take_while(|part| HARMLESS.contains(part)).count();
            let reached = skipped <= MAX_SKIPPED && parts.get(skipped).is_some_and(|it| EMULATED.contains(it));
            let expected = if reached { cheap_at(parts[..skipped].concat().len() as u64) } else { STEPPED_ENTRY };
            prop_assert_eq!(choose_x86(&parts.concat()), expected);
        }

        #[test]
        fn any_bytes_give_a_site_inside_them(code in prop::collection::vec(any::<u8>(), 1..64)) {
            prop_assert!(choose_x86(&code).offset < code.len() as u64);
        }

        #[test]
        fn a_damaged_prologue_gives_its_entry_or_an_emulated_instruction(damage in Damage::several()) {
            let mut code = [ENDBR, CMP, LOAD_RAX, JE, PUSH_RBP, SUB_RSP, CMP, STORE_STACK, JUMP_RAX, RET].concat();
            damage.iter().for_each(|it| it.apply(&mut code));
            let site = choose_x86(&code);
            let opcode = &code[site.offset as usize..];
            let is_cheap = matches!(
                opcode,
                [0x50..=0x57 | 0x70..=0x7f | 0x90 | 0xe8 | 0xe9 | 0xeb, ..] | [0x41, 0x50..=0x57, ..] | [0x0f, 0x80..=0x8f, ..]
            );
            prop_assert!(site == STEPPED_ENTRY || is_cheap, "{site:?} in {code:x?}");
        }
    }
}
