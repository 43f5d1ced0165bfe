"""What a function needs in order to use SME while its callers know nothing of it.

It enters streaming mode and claims ZA in its own prologue. A caller further up may have left data
in ZA to be saved lazily, so that prologue calls `__arm_tpidr2_save`, which not every system has.
No function has unwind tables, so LLVM calls no other routine of the ABI.
"""

# LLVM 22 adds that call late, and without a frame record would lose the return address to it.
ATTRIBUTES = '"aarch64_pstate_sm_body" "aarch64_new_za" "frame-pointer"="all"'

# The routine must preserve x0 to x13, which no function in LLVM IR can promise, and llvmlite has
# an assembler for the host alone. Hence machine code.
_TPIDR2_SAVE = (
    0xD53BD0B0,  #       mrs    x16, tpidr2_el0
    0xB40001D0,  #       cbz    x16, done
    0x7940160E,  #       ldrh   w14, [x16, #10]    the reserved bytes must be 0
    0xB9400E0F,  #       ldr    w15, [x16, #12]
    0x2A0E01EF,  #       orr    w15, w15, w14
    0x3500016F,  #       cbnz   w15, fail
    0x7940120E,  #       ldrh   w14, [x16, #8]     how many slices to save
    0x3400010E,  #       cbz    w14, done
    0xF9400210,  #       ldr    x16, [x16]         and where
    0xB40000D0,  #       cbz    x16, done
    0xE1206200,  # next: str    za[w15, 0], [x16]
    0x04305830,  #       addsvl x16, x16, #1
    0x110005EF,  #       add    w15, w15, #1
    0x6B0E01FF,  #       cmp    w15, w14
    0x54FFFF81,  #       b.ne   next
    0xD65F03C0,  # done: ret
    0xD4200020,  # fail: brk    #1
)
_WORDS = ", ".join(f"i32 {word}" for word in _TPIDR2_SAVE)

SUPPORT = f"""\
@llvm.compiler.used = appending global [1 x ptr] [ptr @__arm_tpidr2_save], section "llvm.metadata"
define internal void @__arm_tpidr2_save() naked nounwind
    prologue [{len(_TPIDR2_SAVE)} x i32] [{_WORDS}] {{
  unreachable
}}"""
"""Internal, so that several models link into one program."""
