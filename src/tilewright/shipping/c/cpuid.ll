; What a C export asks an x86-64 CPU.

; Stores eax, ebx, ecx and edx. LLVM has no intrinsic for this, and llvmlite can assemble inline
; assembly only for the host, so the body is given as machine code.
define internal void @cpuid(i32 %leaf, i32 %subleaf, ptr %registers) naked noinline nounwind
    prologue <{ i8, [3 x i8], [2 x i8], [2 x i8], [2 x i8], [3 x i8], [4 x i8], [4 x i8],
                [4 x i8], i8, i8 }> <{
  i8 u0x53,                  ; push rbx
  [3 x i8] c"\49\89\D0",     ; mov r8, rdx
  [2 x i8] c"\89\F8",        ; mov eax, edi
  [2 x i8] c"\89\F1",        ; mov ecx, esi
  [2 x i8] c"\0F\A2",        ; cpuid
  [3 x i8] c"\41\89\00",     ; mov [r8], eax
  [4 x i8] c"\41\89\58\04",  ; mov [r8 + 4], ebx
  [4 x i8] c"\41\89\48\08",  ; mov [r8 + 8], ecx
  [4 x i8] c"\41\89\50\0C",  ; mov [r8 + 12], edx
  i8 u0x5B,                  ; pop rbx
  i8 u0xC3                   ; ret
}> {
  unreachable
}

define internal i32 @cpuid_register(i32 %leaf, i32 %subleaf, i32 %register) #0 {
  %registers = alloca [4 x i32]
  call void @cpuid(i32 %leaf, i32 %subleaf, ptr %registers)
  %value.at = getelementptr i32, ptr %registers, i32 %register
  %value = load i32, ptr %value.at
  ret i32 %value
}

; Whether the CPU has a feature, and the system saves the registers of the XCR0 bits `state`.
define internal i1 @has_cpuid(i32 %leaf, i32 %subleaf, i32 %register, i32 %bit, i64 %state)
    nounwind "target-features"="+xsave" {
start:
  %last_leaf = call i32 @cpuid_register(i32 0, i32 0, i32 0)
  %basic = call i32 @cpuid_register(i32 1, i32 0, i32 2)
  %has_leaf = icmp uge i32 %last_leaf, %leaf
  %osxsave = lshr i32 %basic, 27
  %has_xgetbv = trunc i32 %osxsave to i1
  %can_ask = and i1 %has_leaf, %has_xgetbv
  br i1 %can_ask, label %ask, label %too_old

ask:
  %word = call i32 @cpuid_register(i32 %leaf, i32 %subleaf, i32 %register)
  %shifted = lshr i32 %word, %bit
  %is_set = trunc i32 %shifted to i1
  %enabled = call i64 @llvm.x86.xgetbv(i32 0)
  %saved = and i64 %enabled, %state
  %is_saved = icmp eq i64 %saved, %state
  %is_usable = and i1 %is_set, %is_saved
  ret i1 %is_usable

too_old:
  ret i1 false
}
