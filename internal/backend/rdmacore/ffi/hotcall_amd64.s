//go:build linux && (cgo || rdmadevice) && !go1.27 && !purego

#include "textflag.h"
#include "go_asm.h"

GLOBL ·trampoline(SB), NOPTR|RODATA, $8
DATA ·trampoline(SB)/8, $jump<>(SB)

// jump is called as a C function, with a *HotCall in DI.
TEXT jump<>(SB), NOSPLIT|NOFRAME, $0
	MOVQ HotCall_Func(DI), AX
	MOVQ (HotCall_Args+16)(DI), DX
	MOVQ (HotCall_Args+8)(DI), SI
	MOVQ HotCall_Args(DI), DI
	JMP  AX
