//go:build linux && (cgo || rdmadevice) && !go1.27 && !purego

#include "textflag.h"
#include "go_asm.h"

GLOBL ·trampoline(SB), NOPTR|RODATA, $8
DATA ·trampoline(SB)/8, $jump<>(SB)

// jump is called as C is, with a *hotCall in DI.
TEXT jump<>(SB), NOSPLIT|NOFRAME, $0
	MOVQ hotCall_f(DI), AX
	MOVQ (hotCall_args+16)(DI), DX
	MOVQ (hotCall_args+8)(DI), SI
	MOVQ hotCall_args(DI), DI
	JMP  AX
