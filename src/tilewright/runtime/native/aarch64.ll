; AArch64: the floating-point mode, which is in FPCR, and the hint for a spinning thread.

; Round to nearest, keep subnormals, trap nothing.
@default_float_mode = internal constant i64 0

; Sets the mode, and returns the one it replaced.
define internal i64 @swap_float_mode(i64 %mode) #0 {
  %replaced = call i64 @llvm.aarch64.get.fpcr()
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret i64 %replaced
}

define internal void @spin_hint() #0 {
  call void @llvm.aarch64.hint(i32 1)  ; yield
  ret void
}
