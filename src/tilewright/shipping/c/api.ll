; The functions of the exported C header, on top of the runtime. `PREFIX` becomes the export's name.
;
; The export adds `@description`, `@missing_feature` and, from the other files here, `@count_cpus`.

%Description = type {
  ptr,       ; 0 entry
  i64,       ; 1 the number of inputs
  i64,       ; 2 the number of outputs
  i64,       ; 3 the size of the weights, a positive multiple of 64
  [2 x i64]  ; 4 their checksum
}

%Handle = type { %Model, ptr }  ; with its copy of misaligned weights, or null

declare i32 @snprintf(ptr, i64, ptr, ...)
declare i32 @pthread_atfork(ptr, ptr, ptr)

@message = internal thread_local global [1024 x i8] zeroinitializer
@watches_forks = internal global i64 0

@null_argument = internal constant [20 x i8] c"an argument is null\00"
@bad_threads = internal constant [42 x i8] c"threads must be from 0 to 1024, not %1$ld\00"
@wrong_cpu = internal constant [43 x i8] c"the model needs %1$s, which this CPU lacks\00"
@wrong_size = internal constant [40 x i8] c"the weights have %1$ld bytes, not %2$ld\00"
@wrong_weights = internal constant [48 x i8] c"the weights are damaged, or are another model's\00"
@bad_tensor = internal constant [53 x i8] c"input %1$ld has a negative size, or elements at null\00"
@no_memory = internal constant [27 x i8] c"there is not enough memory\00"

define i32 @PREFIX_create(ptr %weights, i64 %size, i32 %threads, ptr %result) #0 {
start:
  %has_result = icmp ne ptr %result, null
  br i1 %has_result, label %check, label %null

null:
  call void @report(ptr @null_argument, i64 0, i64 0)
  ret i32 1

check:
  store ptr null, ptr %result
  %chosen = sext i32 %threads to i64
  %fault = call i32 @check_creation(ptr %weights, i64 %size, i64 %chosen)
  %is_ok = icmp eq i32 %fault, 0
  br i1 %is_ok, label %create, label %refused

refused:
  ret i32 %fault

create:
  call void @watch_forks()
  %cpus = call i64 @count_cpus()
  %default = call i64 @llvm.umin.i64(i64 %cpus, i64 1024)
  %is_default = icmp eq i64 %chosen, 0
  %count = select i1 %is_default, i64 %default, i64 %chosen
  %handle = call ptr @new_handle(ptr %weights, i64 %size, i64 %count)
  store ptr %handle, ptr %result
  %has_failed = icmp eq ptr %handle, null
  br i1 %has_failed, label %out_of_memory, label %done

out_of_memory:
  call void @report(ptr @no_memory, i64 0, i64 0)
  ret i32 2

done:
  ret i32 0
}

define i32 @PREFIX_run(ptr %handle, ptr %inputs, ptr %outputs) #0 {
start:
  %run = alloca %Run
  %has_outputs = icmp ne ptr %outputs, null
  br i1 %has_outputs, label %check, label %null

null:
  call void @report(ptr @null_argument, i64 0, i64 0)
  ret i32 1

check:
  %count = load i64, ptr getelementptr (%Description, ptr @description, i64 0, i32 1)
  %has_handle = icmp ne ptr %handle, null
  %has_inputs = icmp ne ptr %inputs, null
  %needs_none = icmp eq i64 %count, 0
  %has_enough = or i1 %has_inputs, %needs_none
  %has_all = and i1 %has_handle, %has_enough
  br i1 %has_all, label %each_input, label %failed

each_input:
  %index = phi i64 [0, %check], [%next, %one_input]
  %has_more = icmp slt i64 %index, %count
  br i1 %has_more, label %one_input, label %call

one_input:
  %input = getelementptr %Tensor, ptr %inputs, i64 %index
  %is_sound = call i1 @is_sound(ptr %input)
  %next = add i64 %index, 1
  br i1 %is_sound, label %each_input, label %failed

call:
  store %Run zeroinitializer, ptr %run
  %status = call i32 @run_model(ptr %run, ptr %handle, ptr %inputs, ptr %outputs)
  %message.at = getelementptr %Run, ptr %run, i64 0, i32 6
  %first.at = getelementptr %Run, ptr %run, i64 0, i32 7, i64 0
  %second.at = getelementptr %Run, ptr %run, i64 0, i32 7, i64 1
  %message = load ptr, ptr %message.at
  %detail = load i64, ptr %first.at
  %other_detail = load i64, ptr %second.at
  switch i32 %status, label %refused [i32 0, label %done  i32 2, label %failed]

refused:
  br label %failed

failed:
  %cause = phi i32 [1, %check], [1, %one_input], [2, %call], [%status, %refused]
  %format = phi ptr [@null_argument, %check], [@bad_tensor, %one_input], [@no_memory, %call],
                    [%message, %refused]
  %first = phi i64 [0, %check], [%index, %one_input], [0, %call], [%detail, %refused]
  %second = phi i64 [0, %check], [0, %one_input], [0, %call], [%other_detail, %refused]
  call void @report(ptr %format, i64 %first, i64 %second)
  call void @clear_outputs(ptr %outputs)
  ret i32 %cause

done:
  ret i32 0
}

define void @PREFIX_free_outputs(ptr %outputs) #0 {
start:
  %count = load i64, ptr getelementptr (%Description, ptr @description, i64 0, i32 2)
  %is_null = icmp eq ptr %outputs, null
  br i1 %is_null, label %done, label %each

each:
  %index = phi i64 [0, %start], [%next, %one]
  %has_more = icmp slt i64 %index, %count
  br i1 %has_more, label %one, label %clear

one:
  %output = getelementptr %Tensor, ptr %outputs, i64 %index
  %data = load ptr, ptr %output
  call void @recycle_unless_null(ptr %data)
  %next = add i64 %index, 1
  br label %each

clear:
  call void @clear_outputs(ptr %outputs)
  br label %done

done:
  ret void
}

define void @PREFIX_destroy(ptr %handle) #0 {
start:
  %is_null = icmp eq ptr %handle, null
  br i1 %is_null, label %done, label %destroy

destroy:
  %heap.at = getelementptr %Model, ptr %handle, i64 0, i32 3
  %copy.at = getelementptr %Handle, ptr %handle, i64 0, i32 1
  %heap = load ptr, ptr %heap.at
  %copy = load ptr, ptr %copy.at
  call void @recycle_unless_null(ptr %copy)
  call void @close_heap(ptr %heap)
  call void @free(ptr %handle)
  br label %done

done:
  ret void
}

define ptr @PREFIX_error() #0 {
  %message = call ptr @llvm.threadlocal.address.p0(ptr @message)
  ret ptr %message
}

; Sets this thread's message.
define internal void @report(ptr %format, i64 %first, i64 %second) #0 {
  %message = call ptr @PREFIX_error()
  call i32 (ptr, i64, ptr, ...) @snprintf(
      ptr %message, i64 1024, ptr %format, i64 %first, i64 %second)
  ret void
}

; Reports the first fault in the arguments of `create` or in the CPU, and returns its status.
define internal i32 @check_creation(ptr %weights, i64 %size, i64 %threads) #0 {
start:
  %expected = load i64, ptr getelementptr (%Description, ptr @description, i64 0, i32 3)
  %has_weights = icmp ne ptr %weights, null
  br i1 %has_weights, label %count, label %failed

count:
  %is_count = icmp ule i64 %threads, 1024
  br i1 %is_count, label %cpu, label %failed

cpu:
  %missing = call ptr @missing_feature()
  %name = ptrtoint ptr %missing to i64
  %has_features = icmp eq i64 %name, 0
  br i1 %has_features, label %measure, label %failed

measure:
  %is_size = icmp eq i64 %size, %expected
  br i1 %is_size, label %sum, label %failed

sum:
  %are_ours = call i1 @has_checksum(ptr %weights, i64 %size)
  br i1 %are_ours, label %done, label %failed

failed:
  %status = phi i32 [1, %start], [1, %count], [6, %cpu], [5, %measure], [5, %sum]
  %format = phi ptr [@null_argument, %start], [@bad_threads, %count], [@wrong_cpu, %cpu],
                    [@wrong_size, %measure], [@wrong_weights, %sum]
  %detail = phi i64 [0, %start], [%threads, %count], [%name, %cpu], [%size, %measure], [0, %sum]
  call void @report(ptr %format, i64 %detail, i64 %expected)
  ret i32 %status

done:
  ret i32 0
}

; `interface.checksum`: the sum of the 32-bit words, and the sum of its running values.
define internal i1 @has_checksum(ptr %weights, i64 %size) #0 {
start:
  br label %each

each:
  %offset = phi i64 [0, %start], [%next, %each]
  %sum = phi i64 [0, %start], [%new_sum, %each]
  %sums = phi i64 [0, %start], [%new_sums, %each]
  %word.at = getelementptr i8, ptr %weights, i64 %offset
  %word = load i32, ptr %word.at, align 1
  %wide = zext i32 %word to i64
  %new_sum = add i64 %sum, %wide
  %new_sums = add i64 %sums, %new_sum
  %next = add i64 %offset, 4
  %has_more = icmp ult i64 %next, %size
  br i1 %has_more, label %each, label %compare

compare:
  %first = load i64, ptr getelementptr (%Description, ptr @description, i64 0, i32 4, i64 0)
  %second = load i64, ptr getelementptr (%Description, ptr @description, i64 0, i32 4, i64 1)
  %has_first = icmp eq i64 %new_sum, %first
  %has_second = icmp eq i64 %new_sums, %second
  %has_both = and i1 %has_first, %has_second
  ret i1 %has_both
}

; Null if there is no memory.
define internal ptr @new_handle(ptr %weights, i64 %size, i64 %threads) #0 {
start:
  %bytes = ptrtoint ptr getelementptr (%Handle, ptr null, i64 1) to i64
  %handle = call ptr @calloc(i64 1, i64 %bytes)
  %has_handle = icmp ne ptr %handle, null
  br i1 %has_handle, label %open, label %failed

open:
  %heap = call ptr @open_heap()
  %has_heap = icmp ne ptr %heap, null
  br i1 %has_heap, label %inspect, label %failed

inspect:
  %address = ptrtoint ptr %weights to i64
  %offset = and i64 %address, 63
  %is_aligned = icmp eq i64 %offset, 0
  br i1 %is_aligned, label %fill, label %make_room

make_room:
  %block = call ptr @new_block(ptr %heap, i64 %size)
  %has_block = icmp ne ptr %block, null
  br i1 %has_block, label %align, label %close

align:
  %copy = getelementptr %Block, ptr %block, i64 1
  call void @llvm.memcpy.p0.p0.i64(ptr %copy, ptr %weights, i64 %size, i1 false)
  %copy.at = getelementptr %Handle, ptr %handle, i64 0, i32 1
  store ptr %copy, ptr %copy.at
  br label %fill

fill:
  %aligned = phi ptr [%weights, %inspect], [%copy, %align]
  %description = load %Description, ptr @description
  %entry = extractvalue %Description %description, 0
  %inputs = extractvalue %Description %description, 1
  %outputs = extractvalue %Description %description, 2
  %model.0 = insertvalue %Model zeroinitializer, ptr %entry, 0
  %model.1 = insertvalue %Model %model.0, ptr %aligned, 1
  %model.2 = insertvalue %Model %model.1, i64 %threads, 2
  %model.3 = insertvalue %Model %model.2, ptr %heap, 3
  %model.4 = insertvalue %Model %model.3, i64 %inputs, 4
  %model.5 = insertvalue %Model %model.4, i64 %outputs, 5
  %model = insertvalue %Model %model.5, ptr @parallel_for, 6
  store %Model %model, ptr %handle
  ret ptr %handle

close:
  call void @close_heap(ptr %heap)
  br label %failed

failed:
  call void @free(ptr %handle)
  ret ptr null
}

; Whether a tensor could be an array at all. The entry checks that it is the one it expects.
define internal i1 @is_sound(ptr %tensor) #0 {
start:
  %rank.at = getelementptr %Tensor, ptr %tensor, i64 0, i32 2
  %rank = load i32, ptr %rank.at
  %axes = call i32 @llvm.umin.i32(i32 %rank, i32 16)
  br label %each

each:
  %axis = phi i32 [0, %start], [%next, %one]
  %least = phi i64 [1, %start], [%lesser, %one]
  %has_more = icmp ult i32 %axis, %axes
  br i1 %has_more, label %one, label %judge

one:
  %size.at = getelementptr %Tensor, ptr %tensor, i64 0, i32 3, i32 %axis
  %size = load i64, ptr %size.at
  %lesser = call i64 @llvm.smin.i64(i64 %least, i64 %size)
  %next = add i32 %axis, 1
  br label %each

judge:
  %data = load ptr, ptr %tensor
  %has_data = icmp ne ptr %data, null
  %is_empty = icmp eq i64 %least, 0
  %has_sizes = icmp sge i64 %least, 0
  %is_sound = select i1 %has_data, i1 %has_sizes, i1 %is_empty
  ret i1 %is_sound
}

define internal void @clear_outputs(ptr %outputs) #0 {
  %count = load i64, ptr getelementptr (%Description, ptr @description, i64 0, i32 2)
  %end = getelementptr %Tensor, ptr null, i64 %count
  %bytes = ptrtoint ptr %end to i64
  call void @llvm.memset.p0.i64(ptr %outputs, i8 0, i64 %bytes, i1 false)
  ret void
}

define internal void @recycle_unless_null(ptr %data) #0 {
start:
  %is_null = icmp eq ptr %data, null
  br i1 %is_null, label %done, label %recycle

recycle:
  call void @recycle(ptr %data)
  br label %done

done:
  ret void
}

define internal void @watch_forks() #0 {
start:
  %watches = atomicrmw xchg ptr @watches_forks, i64 1 monotonic
  %is_first = icmp eq i64 %watches, 0
  br i1 %is_first, label %register, label %done

register:
  call i32 @pthread_atfork(ptr null, ptr null, ptr @forget_workers)
  br label %done

done:
  ret void
}
