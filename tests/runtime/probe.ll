; A hand-written model that lets tests steer the runtime.
;
; Its input is i64[5]: tasks, launches, the work in a task, the task that fails, and the bytes of a
; workspace, which it fills and never releases. Its output is i64[tasks, 4]. Each task's row holds
; how often it ran, its last thread, the bits of a subnormal quotient, and the first weight.

%Tensor = type { ptr, i32, i32, [16 x i64] }
%Context = type { i64, i64, ptr, ptr, ptr, i64, ptr, [2 x i64] }

@wrong_rank = internal constant [39 x i8] c"input 'plan' has rank %1$ld, not %2$ld\00"
@failed_task = internal constant [24 x i8] c"task %1$ld failed 100%%\00"
@tiny = internal global double 0x0010000000000000

define internal i32 @task(ptr %arguments, i64 %index, i64 %thread) nounwind {
start:
  %fields = load { i64, ptr, i64, i64, i64 }, ptr %arguments
  %rows = extractvalue { i64, ptr, i64, i64, i64 } %fields, 1
  %work = extractvalue { i64, ptr, i64, i64, i64 } %fields, 2
  %failing = extractvalue { i64, ptr, i64, i64, i64 } %fields, 3
  %weight = extractvalue { i64, ptr, i64, i64, i64 } %fields, 4
  br label %busy
busy:
  %step = phi i64 [0, %start], [%next, %busy]
  %tiny = load volatile double, ptr @tiny
  %next = add i64 %step, 1
  %more = icmp slt i64 %next, %work
  br i1 %more, label %busy, label %record
record:
  %runs.at = getelementptr [4 x i64], ptr %rows, i64 %index, i64 0
  %thread.at = getelementptr [4 x i64], ptr %rows, i64 %index, i64 1
  %quotient.at = getelementptr [4 x i64], ptr %rows, i64 %index, i64 2
  %weight.at = getelementptr [4 x i64], ptr %rows, i64 %index, i64 3
  %quotient = fdiv double %tiny, 3.0
  atomicrmw add ptr %runs.at, i64 1 monotonic
  store i64 %thread, ptr %thread.at
  store double %quotient, ptr %quotient.at
  store i64 %weight, ptr %weight.at
  %fails = icmp eq i64 %index, %failing
  %status = zext i1 %fails to i32
  ret i32 %status
}

define i32 @probe(ptr %context, ptr %weights, ptr %input, ptr %output) nounwind {
start:
  %arguments = alloca { i64, ptr, i64, i64, i64 }
  %fields = load %Context, ptr %context
  %threads = extractvalue %Context %fields, 1
  %parallel_for = extractvalue %Context %fields, 2
  %allocate = extractvalue %Context %fields, 3
  %message.at = getelementptr %Context, ptr %context, i64 0, i32 6
  %first.at = getelementptr %Context, ptr %context, i64 0, i32 7, i64 0
  %second.at = getelementptr %Context, ptr %context, i64 0, i32 7, i64 1
  %rank.at = getelementptr %Tensor, ptr %input, i64 0, i32 2
  %rank = load i32, ptr %rank.at
  %is_vector = icmp eq i32 %rank, 1
  br i1 %is_vector, label %read, label %refuse
refuse:
  %wide_rank = sext i32 %rank to i64
  store ptr @wrong_rank, ptr %message.at
  store i64 %wide_rank, ptr %first.at
  store i64 1, ptr %second.at
  ret i32 1
read:
  %plan.at = load ptr, ptr %input
  %plan = load [5 x i64], ptr %plan.at
  %tasks = extractvalue [5 x i64] %plan, 0
  %launches = extractvalue [5 x i64] %plan, 1
  %work = extractvalue [5 x i64] %plan, 2
  %failing = extractvalue [5 x i64] %plan, 3
  %workspace_bytes = extractvalue [5 x i64] %plan, 4
  %bytes = mul i64 %tasks, 32
  %rows = call ptr %allocate(ptr %context, i64 %bytes)
  %workspace = call ptr %allocate(ptr %context, i64 %workspace_bytes)
  %no_rows = icmp eq ptr %rows, null
  %no_workspace = icmp eq ptr %workspace, null
  %no_memory = or i1 %no_rows, %no_workspace
  br i1 %no_memory, label %out_of_memory, label %prepare
out_of_memory:
  ret i32 2
prepare:
  call void @llvm.memset.p0.i64(ptr %rows, i8 0, i64 %bytes, i1 false)
  call void @llvm.memset.p0.i64(ptr %workspace, i8 -1, i64 %workspace_bytes, i1 false)
  %weight = load i64, ptr %weights
  %with_rows = insertvalue { i64, ptr, i64, i64, i64 } zeroinitializer, ptr %rows, 1
  %with_work = insertvalue { i64, ptr, i64, i64, i64 } %with_rows, i64 %work, 2
  %with_failing = insertvalue { i64, ptr, i64, i64, i64 } %with_work, i64 %failing, 3
  %with_weight = insertvalue { i64, ptr, i64, i64, i64 } %with_failing, i64 %weight, 4
  store { i64, ptr, i64, i64, i64 } %with_weight, ptr %arguments
  %with_data = insertvalue { ptr, i32, i32, i64, i64 }
      { ptr null, i32 7, i32 2, i64 0, i64 4 }, ptr %rows, 0
  %described = insertvalue { ptr, i32, i32, i64, i64 } %with_data, i64 %tasks, 3
  store { ptr, i32, i32, i64, i64 } %described, ptr %output
  br label %each
each:
  %launch = phi i64 [0, %prepare], [%next, %one]
  %more = icmp slt i64 %launch, %launches
  br i1 %more, label %one, label %done
one:
  store i64 %launch, ptr %arguments
  %status = call i32 %parallel_for(
      ptr %context, ptr @task, ptr %arguments, i64 %tasks, i64 %threads)
  %next = add i64 %launch, 1
  %is_ok = icmp eq i32 %status, 0
  br i1 %is_ok, label %each, label %stopped
stopped:
  store ptr @failed_task, ptr %message.at
  store i64 %failing, ptr %first.at
  ret i32 %status
done:
  ret i32 0
}
