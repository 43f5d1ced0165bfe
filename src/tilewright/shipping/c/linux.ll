; What a C export asks Linux.

declare i32 @sched_getaffinity(i32, i64, ptr)
declare i64 @getauxval(i64)

; The CPUs in the affinity mask, and at least one.
define internal i64 @count_cpus() #0 {
start:
  %mask = alloca [128 x i64]
  call void @llvm.memset.p0.i64(ptr %mask, i8 0, i64 1024, i1 false)
  call i32 @sched_getaffinity(i32 0, i64 1024, ptr %mask)
  br label %each

each:
  %index = phi i64 [0, %start], [%next, %each]
  %count = phi i64 [0, %start], [%total, %each]
  %word.at = getelementptr i64, ptr %mask, i64 %index
  %word = load i64, ptr %word.at
  %bits = call i64 @llvm.ctpop.i64(i64 %word)
  %total = add i64 %count, %bits
  %next = add i64 %index, 1
  %has_more = icmp ult i64 %next, 128
  br i1 %has_more, label %each, label %done

done:
  %cpus = call i64 @llvm.umax.i64(i64 %total, i64 1)
  ret i64 %cpus
}

; Whether a bit is set in an entry of the auxiliary vector.
define internal i1 @has_hwcap(i64 %entry, i64 %bit) #0 {
  %word = call i64 @getauxval(i64 %entry)
  %shifted = lshr i64 %word, %bit
  %is_set = trunc i64 %shifted to i1
  ret i1 %is_set
}
