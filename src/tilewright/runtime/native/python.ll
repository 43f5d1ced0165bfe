; The runtime as Python calls it: NumPy arrays in and out, timeouts and signals.
;
; `@python_run` is entered with the GIL, and releases it for the run. Describing and wrapping the
; arrays here takes a tenth of the time that it takes through ctypes, and leaves no moment at which
; an interrupt could lose an output. It uses the stable ABIs of CPython and NumPy only.

; `native.Binding`
%Binding = type {
  %Model,
  ptr,  ; 1 the inputs' dtype codes, as i32
  ptr,  ; 2 the outputs' dtypes, as a tuple
  i64   ; 3 the size of the header of a Python object
}

; What follows that header in an array: data, rank, sizes.
%Array = type { ptr, i32, ptr }

%Call = type {
  %Run,
  i64,  ; 1 deadline
  i64,  ; 2 the time between checks for signals
  ptr   ; 3 Python's state for this thread
}

declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyErr_CheckSignals()
declare ptr @PyErr_Occurred()
declare void @PyErr_Clear()
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare ptr @Py_BuildValue(ptr, ...)
declare ptr @PyList_GetItem(ptr, i64)
declare ptr @PyTuple_New(i64)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare ptr @PyCapsule_New(ptr, ptr, ptr)
declare ptr @PyCapsule_GetPointer(ptr, ptr)
declare ptr @PyArray_NewFromDescr(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr)
declare i32 @PyArray_SetBaseObject(ptr, ptr)
@PyArray_Type = external global i8

@failure_format = internal constant [7 x i8] c"[iyLL]\00"

; Runs a model on a list of contiguous, aligned arrays of the right dtypes. Times are in
; nanoseconds. Returns a tuple of arrays, or the list [status, message, detail, detail], or null
; with the exception that a signal handler raised.
define internal ptr @python_run(ptr %binding, ptr %arrays, i64 %timeout, i64 %signal_interval) #0 {
start:
  %call = alloca %Call
  %input_count.at = getelementptr %Model, ptr %binding, i64 0, i32 4
  %output_count.at = getelementptr %Model, ptr %binding, i64 0, i32 5
  %input_count = load i64, ptr %input_count.at
  %output_count = load i64, ptr %output_count.at
  %inputs = alloca %Tensor, i64 %input_count
  %outputs = alloca %Tensor, i64 %output_count
  call void @describe_arrays(ptr %binding, ptr %arrays, ptr %inputs, i64 %input_count)

  store %Call zeroinitializer, ptr %call
  %on_alarm.at = getelementptr %Run, ptr %call, i64 0, i32 12
  %deadline.at = getelementptr %Call, ptr %call, i64 0, i32 1
  %interval.at = getelementptr %Call, ptr %call, i64 0, i32 2
  %state.at = getelementptr %Call, ptr %call, i64 0, i32 3
  %time = call i64 @now()
  %deadline = add i64 %time, %timeout
  store ptr @on_alarm, ptr %on_alarm.at
  store i64 %deadline, ptr %deadline.at
  store i64 %signal_interval, ptr %interval.at
  call void @set_alarm(ptr %call, i64 %time)

  %state = call ptr @PyEval_SaveThread()
  store ptr %state, ptr %state.at
  %status = call i32 @run_model(ptr %call, ptr %binding, ptr %inputs, ptr %outputs)
  call void @PyEval_RestoreThread(ptr %state)
  %is_ok = icmp eq i32 %status, 0
  br i1 %is_ok, label %wrap, label %stopped

wrap:
  %results = call ptr @wrap_outputs(ptr %binding, ptr %outputs, i64 %output_count)
  %is_wrapped = icmp ne ptr %results, null
  br i1 %is_wrapped, label %succeeded, label %too_large

succeeded:
  ret ptr %results

too_large:
  call void @PyErr_Clear()
  br label %failed

stopped:
  %exception = call ptr @PyErr_Occurred()
  %has_raised = icmp ne ptr %exception, null
  br i1 %has_raised, label %raised, label %failed

raised:
  ret ptr null

failed:
  %cause = phi i32 [%status, %stopped], [2, %too_large]
  %message.at = getelementptr %Run, ptr %call, i64 0, i32 6
  %first.at = getelementptr %Run, ptr %call, i64 0, i32 7, i64 0
  %second.at = getelementptr %Run, ptr %call, i64 0, i32 7, i64 1
  %message = load ptr, ptr %message.at
  %first = load i64, ptr %first.at
  %second = load i64, ptr %second.at
  %failure = call ptr (ptr, ...) @Py_BuildValue(
      ptr @failure_format, i32 %cause, ptr %message, i64 %first, i64 %second)
  ret ptr %failure
}

define internal void @set_alarm(ptr %call, i64 %time) #0 {
  %alarm.at = getelementptr %Run, ptr %call, i64 0, i32 11
  %deadline.at = getelementptr %Call, ptr %call, i64 0, i32 1
  %interval.at = getelementptr %Call, ptr %call, i64 0, i32 2
  %deadline = load i64, ptr %deadline.at
  %interval = load i64, ptr %interval.at
  %next_check = add i64 %time, %interval
  %alarm = call i64 @llvm.smin.i64(i64 %deadline, i64 %next_check)
  store i64 %alarm, ptr %alarm.at
  ret void
}

; Cancels at the deadline. Before it, lets Python run its signal handlers, and cancels if one
; raises, as the one for Ctrl-C does.
define internal i1 @on_alarm(ptr %call, i64 %time) #0 {
start:
  %deadline.at = getelementptr %Call, ptr %call, i64 0, i32 1
  %deadline = load i64, ptr %deadline.at
  %is_late = icmp sge i64 %time, %deadline
  br i1 %is_late, label %cancel, label %signals

signals:
  %state.at = getelementptr %Call, ptr %call, i64 0, i32 3
  %state = load ptr, ptr %state.at
  call void @PyEval_RestoreThread(ptr %state)
  %error = call i32 @PyErr_CheckSignals()
  call ptr @PyEval_SaveThread()
  %has_raised = icmp ne i32 %error, 0
  br i1 %has_raised, label %cancel, label %carry_on

carry_on:
  %later = call i64 @now()
  call void @set_alarm(ptr %call, i64 %later)
  ret i1 false

cancel:
  ret i1 true
}

define internal void @describe_arrays(ptr %binding, ptr %arrays, ptr %tensors, i64 %count) #0 {
start:
  %codes.at = getelementptr %Binding, ptr %binding, i64 0, i32 1
  %header.at = getelementptr %Binding, ptr %binding, i64 0, i32 3
  %codes = load ptr, ptr %codes.at
  %header = load i64, ptr %header.at
  br label %each

each:
  %index = phi i64 [0, %start], [%next, %describe]
  %has_more = icmp slt i64 %index, %count
  br i1 %has_more, label %describe, label %done

describe:
  %object = call ptr @PyList_GetItem(ptr %arrays, i64 %index)
  %array = getelementptr i8, ptr %object, i64 %header
  %rank.at = getelementptr %Array, ptr %array, i64 0, i32 1
  %sizes.at = getelementptr %Array, ptr %array, i64 0, i32 2
  %code.at = getelementptr i32, ptr %codes, i64 %index
  %data = load ptr, ptr %array
  %rank = load i32, ptr %rank.at
  %sizes = load ptr, ptr %sizes.at
  %code = load i32, ptr %code.at
  %tensor = getelementptr %Tensor, ptr %tensors, i64 %index
  %tensor.dtype = getelementptr %Tensor, ptr %tensor, i64 0, i32 1
  %tensor.rank = getelementptr %Tensor, ptr %tensor, i64 0, i32 2
  %tensor.sizes = getelementptr %Tensor, ptr %tensor, i64 0, i32 3
  store ptr %data, ptr %tensor
  store i32 %code, ptr %tensor.dtype
  store i32 %rank, ptr %tensor.rank
  %fitting = call i32 @llvm.umin.i32(i32 %rank, i32 16)  ; the entry refuses any higher rank
  %bytes = shl i32 %fitting, 3
  call void @llvm.memcpy.p0.p0.i32(ptr %tensor.sizes, ptr %sizes, i32 %bytes, i1 false)
  %next = add i64 %index, 1
  br label %each

done:
  ret void
}

; A tuple of arrays that own the outputs. On failure, null, with every output recycled.
define internal ptr @wrap_outputs(ptr %binding, ptr %tensors, i64 %count) #0 {
start:
  %dtypes.at = getelementptr %Binding, ptr %binding, i64 0, i32 2
  %dtypes = load ptr, ptr %dtypes.at
  %results = call ptr @PyTuple_New(i64 %count)
  br label %each

each:
  %index = phi i64 [0, %start], [%next, %keep], [%next, %abandon]
  %tuple = phi ptr [%results, %start], [%tuple, %keep], [null, %abandon]
  %has_more = icmp slt i64 %index, %count
  br i1 %has_more, label %wrap, label %done

wrap:
  %next = add i64 %index, 1
  %tensor = getelementptr %Tensor, ptr %tensors, i64 %index
  %dtype = call ptr @PyTuple_GetItem(ptr %dtypes, i64 %index)
  %array = call ptr @wrap_tensor(ptr %tensor, ptr %dtype)
  %has_array = icmp ne ptr %array, null
  %has_tuple = icmp ne ptr %tuple, null
  %has_both = and i1 %has_array, %has_tuple
  br i1 %has_both, label %keep, label %abandon

keep:
  call i32 @PyTuple_SetItem(ptr %tuple, i64 %index, ptr %array)
  br label %each

abandon:
  call void @Py_DecRef(ptr %array)
  call void @Py_DecRef(ptr %tuple)
  br label %each

done:
  ret ptr %tuple
}

; An array whose base is a capsule that recycles the data. On failure, null, with the data recycled.
define internal ptr @wrap_tensor(ptr %tensor, ptr %dtype) #0 {
start:
  %data = load ptr, ptr %tensor
  %owner = call ptr @PyCapsule_New(ptr %data, ptr null, ptr @recycle_capsule)
  %has_owner = icmp ne ptr %owner, null
  br i1 %has_owner, label %view, label %no_owner

view:
  %rank.at = getelementptr %Tensor, ptr %tensor, i64 0, i32 2
  %sizes = getelementptr %Tensor, ptr %tensor, i64 0, i32 3
  %rank = load i32, ptr %rank.at
  call void @Py_IncRef(ptr %dtype)
  %array = call ptr @PyArray_NewFromDescr(ptr @PyArray_Type, ptr %dtype, i32 %rank, ptr %sizes,
      ptr null, ptr %data, i32 u0x501, ptr null)  ; NPY_ARRAY_CARRAY
  %has_array = icmp ne ptr %array, null
  br i1 %has_array, label %attach, label %no_array

attach:
  call i32 @PyArray_SetBaseObject(ptr %array, ptr %owner)
  ret ptr %array

no_array:
  call void @Py_DecRef(ptr %owner)
  ret ptr null

no_owner:
  call void @recycle(ptr %data)
  ret ptr null
}

define internal void @recycle_capsule(ptr %capsule) #0 {
  %data = call ptr @PyCapsule_GetPointer(ptr %capsule, ptr null)
  call void @recycle(ptr %data)
  ret void
}

; `native.Functions`
@python_functions = constant [6 x ptr] [
  ptr @open_heap, ptr @close_heap, ptr @forget_workers, ptr @parallel_for, ptr @now, ptr @python_run
]
