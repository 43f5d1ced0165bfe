; x86-64: the floating-point mode, which is in MXCSR, and the hint for a spinning thread.

; Round to nearest, keep subnormals, trap nothing.
@default_float_mode = internal constant i64 u0x1F80

; Sets the mode, and returns the one it replaced.
define internal i64 @swap_float_mode(i64 %mode) #0 {
  %register = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %register)
  %old = load i32, ptr %register
  %new = trunc i64 %mode to i32
  store i32 %new, ptr %register
  call void @llvm.x86.sse.ldmxcsr(ptr %register)
  %replaced = zext i32 %old to i64
  ret i64 %replaced
}

define internal void @spin_hint() #0 {
  call void @llvm.x86.sse2.pause()
  ret void
}
