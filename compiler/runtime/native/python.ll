; Calls an artifact's code from Python, as a builtin function, in well under a microsecond.

; These mirror the structures in `workspace.py` and `abi.py`.
%Port = type { ptr, i64 }    ; dtype, rank
%Tensor = type { ptr, ptr }  ; data, shape
%Binding = type {
  ptr, ptr, ptr,             ; 0 call, 1 entry, 2 weights
  i64, i64, ptr, ptr,        ; 3 input count, 4 output count, 5 ports, 6 tensors: inputs first
  ptr, i64,                  ; 7 slots, 8 their count
  i64,                       ; 9 the size of an object's header, which ends with its type
  i64, ptr, i64              ; 10 when signals were checked, 11 saved thread state, 12 for slots.ll
}
; What follows the header of a NumPy array: data, rank, shape, strides, base, dtype, flags.
%Array = type { ptr, i32, ptr, ptr, ptr, ptr, i32 }

@onnxc_array_type = global ptr null ; set from Python, since only functions can be imported
@is_in_python = internal global i32 0, align 128 ; a call has returned, and none has begun since

declare i8 @PyArray_EquivTypes(ptr, ptr)
declare ptr @PyArray_NewFromDescr(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr)
declare i32 @PyArray_SetBaseObject(ptr, ptr)
declare ptr @PyCapsule_New(ptr, ptr, ptr)
declare ptr @PyCapsule_GetPointer(ptr, ptr)
declare i32 @PyErr_CheckSignals()
declare ptr @PyErr_Occurred()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyList_New(i64)
declare i32 @PyList_SetItem(ptr, i64, ptr)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)

; Return the list of outputs, or a status. Arguments that need converting give WRONG_SHAPE.
define ptr @onnxc_invoke(ptr %self, ptr %arguments, i64 %count) {
entry:
  %binding = call ptr @PyLong_AsVoidPtr(ptr %self)
  %is_bound = call i1 @bind_inputs(ptr %binding, ptr %arguments, i64 %count)
  br i1 %is_bound, label %run, label %report
run:
  %entry.at = getelementptr %Binding, ptr %binding, i32 0, i32 1
  %weights.at = getelementptr %Binding, ptr %binding, i32 0, i32 2
  %tensors.at = getelementptr %Binding, ptr %binding, i32 0, i32 6
  %thread.at = getelementptr %Binding, ptr %binding, i32 0, i32 11
  %call = load ptr, ptr %binding
  %code = load ptr, ptr %entry.at
  %weights = load ptr, ptr %weights.at
  %inputs = load ptr, ptr %tensors.at
  %outputs = getelementptr %Tensor, ptr %inputs, i64 %count
  %thread = call ptr @PyEval_SaveThread()
  store atomic i32 0, ptr @is_in_python monotonic, align 4
  store ptr %thread, ptr %thread.at
  %status = call i32 @onnxc_call(ptr %code, ptr %call, ptr %weights, ptr %inputs, ptr %outputs)
  call void @await_turn()
  call void @PyEval_RestoreThread(ptr %thread)
  %is_fine = icmp eq i32 %status, 0
  br i1 %is_fine, label %collect, label %failed
collect:
  %list = call ptr @take_outputs(ptr %binding, i64 %count)
  %slots.at = getelementptr %Binding, ptr %binding, i32 0, i32 7
  %slot_count.at = getelementptr %Binding, ptr %binding, i32 0, i32 8
  %slots = load ptr, ptr %slots.at
  %slot_count = load i64, ptr %slot_count.at
  call void @onnxc_finish(ptr %slots, i64 %slot_count)
  ret ptr %list
failed:
  %error = call ptr @PyErr_Occurred()
  %is_raised = icmp ne ptr %error, null
  br i1 %is_raised, label %raise, label %report
raise:
  ret ptr null
report:
  %reason = phi i32 [ -3, %entry ], [ %status, %failed ]
  %wide = sext i32 %reason to i64
  %number = call ptr @PyLong_FromLongLong(i64 %wide)
  ret ptr %number
}

; A thread that finds the GIL taken sleeps, for longer than a small model runs. If another caller
; has it, that one is likely to call again at once, so spin for a few microseconds first.
define internal void @await_turn() {
entry:
  br label %try
try:
  %spins = phi i64 [ 0, %entry ], [ %spun, %spin ]
  %outcome = cmpxchg ptr @is_in_python, i32 0, i32 1 monotonic monotonic
  %is_ours = extractvalue { i32, i1 } %outcome, 1
  br i1 %is_ours, label %done, label %spin
spin:
  call void @relax()
  %spun = add i64 %spins, 1
  %is_long = icmp ugt i64 %spun, 200
  br i1 %is_long, label %done, label %try
done:
  ret void
}

; Let Python's signal handlers run, about once a second. The slots directly follow the binding.
define i32 @onnxc_cancelled(ptr %call) {
entry:
  %state.at = getelementptr ptr, ptr %call, i64 4
  %slots = load ptr, ptr %state.at
  %binding = getelementptr %Binding, ptr %slots, i64 -1
  %checked.at = getelementptr %Binding, ptr %binding, i32 0, i32 10
  %checked = load i64, ptr %checked.at
  %now = call i64 @seconds()
  %is_due = icmp ne i64 %now, %checked
  br i1 %is_due, label %check, label %go_on
check:
  store i64 %now, ptr %checked.at
  %thread.at = getelementptr %Binding, ptr %binding, i32 0, i32 11
  %thread = load ptr, ptr %thread.at
  call void @PyEval_RestoreThread(ptr %thread)
  %raised = call i32 @PyErr_CheckSignals()
  call ptr @PyEval_SaveThread()
  ret i32 %raised
go_on:
  ret i32 0
}

define internal i1 @bind_inputs(ptr %binding, ptr %arguments, i64 %count) {
entry:
  %expected.at = getelementptr %Binding, ptr %binding, i32 0, i32 3
  %ports.at = getelementptr %Binding, ptr %binding, i32 0, i32 5
  %tensors.at = getelementptr %Binding, ptr %binding, i32 0, i32 6
  %header.at = getelementptr %Binding, ptr %binding, i32 0, i32 9
  %expected = load i64, ptr %expected.at
  %ports = load ptr, ptr %ports.at
  %tensors = load ptr, ptr %tensors.at
  %header = load i64, ptr %header.at
  %is_complete = icmp eq i64 %count, %expected
  br i1 %is_complete, label %test, label %refuse
test:
  %number = phi i64 [ 0, %entry ], [ %next, %inspect ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %identify, label %accept
identify:
  %object.at = getelementptr ptr, ptr %arguments, i64 %number
  %object = load ptr, ptr %object.at
  %array = getelementptr i8, ptr %object, i64 %header
  %type.at = getelementptr ptr, ptr %array, i64 -1
  %type = load ptr, ptr %type.at
  %array_type = load ptr, ptr @onnxc_array_type
  %is_array = icmp eq ptr %type, %array_type
  br i1 %is_array, label %inspect, label %refuse
inspect:
  %rank.at = getelementptr %Array, ptr %array, i32 0, i32 1
  %shape.at = getelementptr %Array, ptr %array, i32 0, i32 2
  %dtype.at = getelementptr %Array, ptr %array, i32 0, i32 5
  %flags.at = getelementptr %Array, ptr %array, i32 0, i32 6
  %wanted_dtype.at = getelementptr %Port, ptr %ports, i64 %number, i32 0
  %wanted_rank.at = getelementptr %Port, ptr %ports, i64 %number, i32 1
  %data = load ptr, ptr %array
  %short_rank = load i32, ptr %rank.at
  %rank = sext i32 %short_rank to i64
  %shape = load ptr, ptr %shape.at
  %dtype = load ptr, ptr %dtype.at
  %flags = load i32, ptr %flags.at
  %wanted_dtype = load ptr, ptr %wanted_dtype.at
  %wanted_rank = load i64, ptr %wanted_rank.at
  %data.to = getelementptr %Tensor, ptr %tensors, i64 %number, i32 0
  %shape.to = getelementptr %Tensor, ptr %tensors, i64 %number, i32 1
  store ptr %data, ptr %data.to
  store ptr %shape, ptr %shape.to
  %layout = and i32 %flags, 257 ; row-major and aligned
  %has_layout = icmp eq i32 %layout, 257
  %equivalence = call i8 @PyArray_EquivTypes(ptr %dtype, ptr %wanted_dtype) ; unpickling copies a dtype
  %has_dtype = icmp ne i8 %equivalence, 0
  %has_rank = icmp eq i64 %rank, %wanted_rank
  %has_type = and i1 %has_dtype, %has_rank
  %is_exact = and i1 %has_type, %has_layout
  %next = add i64 %number, 1
  br i1 %is_exact, label %test, label %refuse
accept:
  ret i1 true
refuse:
  ret i1 false
}

; Each output's memory leaves its slot for good, and belongs to a capsule that is the array's base.
define internal ptr @take_outputs(ptr %binding, i64 %inputs) {
entry:
  %count.at = getelementptr %Binding, ptr %binding, i32 0, i32 4
  %ports.at = getelementptr %Binding, ptr %binding, i32 0, i32 5
  %tensors.at = getelementptr %Binding, ptr %binding, i32 0, i32 6
  %slots.at = getelementptr %Binding, ptr %binding, i32 0, i32 7
  %count = load i64, ptr %count.at
  %ports = load ptr, ptr %ports.at
  %tensors = load ptr, ptr %tensors.at
  %slots = load ptr, ptr %slots.at
  %list = call ptr @PyList_New(i64 %count)
  %has_list = icmp ne ptr %list, null
  br i1 %has_list, label %test, label %fail
test:
  %number = phi i64 [ 0, %entry ], [ %next, %adopt ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %wrap, label %done
wrap:
  %port = add i64 %inputs, %number
  %dtype.at = getelementptr %Port, ptr %ports, i64 %port, i32 0
  %rank.at = getelementptr %Port, ptr %ports, i64 %port, i32 1
  %data.at = getelementptr %Tensor, ptr %tensors, i64 %port, i32 0
  %shape.at = getelementptr %Tensor, ptr %tensors, i64 %port, i32 1
  %dtype = load ptr, ptr %dtype.at
  %long_rank = load i64, ptr %rank.at
  %rank = trunc i64 %long_rank to i32
  %data = load ptr, ptr %data.at
  %shape = load ptr, ptr %shape.at
  call void @Py_IncRef(ptr %dtype)
  %array_type = load ptr, ptr @onnxc_array_type
  %array = call ptr @PyArray_NewFromDescr(ptr %array_type, ptr %dtype, i32 %rank, ptr %shape,
                                          ptr null, ptr %data, i32 1281, ptr null) ; and writable
  %has_array = icmp ne ptr %array, null
  br i1 %has_array, label %enclose, label %fail
enclose:
  call i32 @PyList_SetItem(ptr %list, i64 %number, ptr %array)
  %block = call ptr @onnxc_take(ptr %slots, i64 %number)
  %capsule = call ptr @PyCapsule_New(ptr %block, ptr null, ptr @free_capsule)
  %has_capsule = icmp ne ptr %capsule, null
  br i1 %has_capsule, label %adopt, label %abandon
adopt:
  call i32 @PyArray_SetBaseObject(ptr %array, ptr %capsule)
  %next = add i64 %number, 1
  br label %test
done:
  ret ptr %list
abandon:
  call void @free(ptr %block)
  br label %fail
fail:
  call void @Py_DecRef(ptr %list)
  ret ptr null
}

define internal void @free_capsule(ptr %capsule) {
  %block = call ptr @PyCapsule_GetPointer(ptr %capsule, ptr null)
  call void @recycle_block(ptr %block)
  ret void
}

; Emulated CUDA kernels call this, and Windows has it only in a header.
declare float @llvm.fabs.f32(float)

define float @fabsf(float %x) {
  %size = call float @llvm.fabs.f32(float %x)
  ret float %size
}
