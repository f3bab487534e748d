// Turns a row of an API table into an exported function that starts as the vendor's does.
//
// Where a uprobe can sit depends on a function's first instructions, so on x86-64 each export is
// an assembly stub with its own address, which passes control to a C body.
#pragma once

#include "api/types.h"
#include "core/failures.h"

#define SIXTEENTH(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, ...) p
#define COUNT(...) SIXTEENTH(__VA_ARGS__, 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1)
#define PASTE(a, b) PASTE_(a, b)
#define PASTE_(a, b) a##b

// EACH(F, int, char) is `F(int, a2), F(char, a1)`.
#define EACH(F, ...) PASTE(EACH_, COUNT(__VA_ARGS__))(F, __VA_ARGS__)
#define EACH_1(F, type) F(type, a1)
#define EACH_2(F, type, ...) F(type, a2), EACH_1(F, __VA_ARGS__)
#define EACH_3(F, type, ...) F(type, a3), EACH_2(F, __VA_ARGS__)
#define EACH_4(F, type, ...) F(type, a4), EACH_3(F, __VA_ARGS__)
#define EACH_5(F, type, ...) F(type, a5), EACH_4(F, __VA_ARGS__)
#define EACH_6(F, type, ...) F(type, a6), EACH_5(F, __VA_ARGS__)
#define EACH_7(F, type, ...) F(type, a7), EACH_6(F, __VA_ARGS__)
#define EACH_8(F, type, ...) F(type, a8), EACH_7(F, __VA_ARGS__)
#define EACH_9(F, type, ...) F(type, a9), EACH_8(F, __VA_ARGS__)
#define EACH_10(F, type, ...) F(type, a10), EACH_9(F, __VA_ARGS__)
#define EACH_11(F, type, ...) F(type, a11), EACH_10(F, __VA_ARGS__)
#define EACH_12(F, type, ...) F(type, a12), EACH_11(F, __VA_ARGS__)
#define EACH_13(F, type, ...) F(type, a13), EACH_12(F, __VA_ARGS__)
#define EACH_14(F, type, ...) F(type, a14), EACH_13(F, __VA_ARGS__)

#define PARAMETER(type, name) type name
#define ARGUMENT(type, name) name
#define PARAMETERS(...) __VA_OPT__(EACH(PARAMETER, __VA_ARGS__))
#define ARGUMENTS(...) __VA_OPT__(EACH(ARGUMENT, __VA_ARGS__))

#define DECLARE_IMPLEMENTATION(symbol, needs, implementation, ...) int implementation(__VA_ARGS__);

#if defined(__x86_64__)

// libcuda: a 10-byte compare with a "shut down" mark, which is never set here.
#define COMPARE_FIRST(target) \
    "cmpl $0x321cba00, driver_shutdown_mark(%rip)\n je 1f\n jmp " target "\n" \
    "1: movl $4, %eax\n ret\n"
// The frame is popped before the jump so that stack arguments are where the body expects them.
#define PUSH_FIRST(target) \
    "pushq %rbp\n .cfi_adjust_cfa_offset 8\n .cfi_offset %rbp, -16\n movq %rsp, %rbp\n" \
    "popq %rbp\n .cfi_adjust_cfa_offset -8\n .cfi_restore %rbp\n jmp " target "\n"
// HIP ends each export with a jump through its dispatch table, so none has a `ret` of its own.
#define ENDBR_FIRST(target) \
    "endbr64\n pushq %rbx\n .cfi_adjust_cfa_offset 8\n leaq " target "(%rip), %rax\n" \
    "popq %rbx\n .cfi_adjust_cfa_offset -8\n jmp *%rax\n"
// Only for functions without stack arguments.
#define SUBTRACT_FIRST(target) \
    "subq $8, %rsp\n .cfi_adjust_cfa_offset 8\n call " target "\n" \
    "addq $8, %rsp\n .cfi_adjust_cfa_offset -8\n ret\n"
// Starts as COMPARE_FIRST does, but stays on the stack. No stack arguments here either.
#define COMPARE_AND_CALL(target) \
    "cmpl $0x321cba00, driver_shutdown_mark(%rip)\n je 1f\n" SUBTRACT_FIRST(target) \
    "1: movl $4, %eax\n ret\n"

#define FORWARD(SHAPE, symbol, target, ...) \
    __asm__(".pushsection .text\n .p2align 4\n .globl " #symbol "\n" \
            ".type " #symbol ", @function\n" #symbol ":\n .cfi_startproc\n" SHAPE(#target) \
            ".cfi_endproc\n .size " #symbol ", . - " #symbol "\n .popsection");

#else

// noipa keeps twins from being folded into one address, and callers from inlining them.
#define FORWARD(SHAPE, symbol, target, ...) \
    __attribute__((noipa)) int symbol(PARAMETERS(__VA_ARGS__)) { \
        return target(ARGUMENTS(__VA_ARGS__)); \
    }

#endif

// `enter` checks or provides what the row needs, and returns a Result.
#define BODY(enter, symbol, needs, implementation, ...) \
    __attribute__((used)) static int body_##symbol(PARAMETERS(__VA_ARGS__)) { \
        int result = injected_failure(#symbol); \
        if (result == SUCCESS) \
            result = enter(needs); \
        return result == SUCCESS ? implementation(ARGUMENTS(__VA_ARGS__)) : result; \
    }
#define EXPORT(SHAPE, enter, symbol, needs, implementation, ...) \
    BODY(enter, symbol, needs, implementation, __VA_ARGS__) \
    FORWARD(SHAPE, symbol, body_##symbol, __VA_ARGS__)
