; The device services that a host program calls for every kernel. They never enter Python: they
; list the work as commands, in rows that `device.py` describes.

%State = type {     ; mirrors `_State` in `services.py`
  ptr, i64,         ; 0 commands, 1 words in a row
  i64, i64,         ; 2 commands so far, 3 how many may wait
  ptr, ptr,         ; 4 slots, 5 the words that each kernel is launched with
  i64, i64,         ; 6 the fault word's address, 7 the most bytes in one copy
  ptr, ptr          ; 8 grow, 9 drain: these two are Python's, and answer as services do
}
%Slot = type { ptr, i64 } ; its address, and one more than its size. An empty one has zeros.

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare i64 @llvm.smin.i64(i64, i64)

define internal ptr @state_of(ptr %call) {
  %state.at = getelementptr ptr, ptr %call, i64 4
  %state = load ptr, ptr %state.at
  ret ptr %state
}

; The answer is the first word of the table of device services.
define internal ptr @answer_of(ptr %call) {
  %device.at = getelementptr ptr, ptr %call, i64 10
  %answer.at = load ptr, ptr %device.at
  ret ptr %answer.at
}

define internal void @succeed(ptr %call) {
  %answer.at = call ptr @answer_of(ptr %call)
  store i64 1, ptr %answer.at
  ret void
}

define void @onnxc_allocate(ptr %call, i64 %slot, i64 %bytes, i64 %kept) {
entry:
  %state = call ptr @state_of(ptr %call)
  %slots.at = getelementptr %State, ptr %state, i32 0, i32 4
  %slots = load ptr, ptr %slots.at
  %address.at = getelementptr %Slot, ptr %slots, i64 %slot, i32 0
  %limit.at = getelementptr %Slot, ptr %slots, i64 %slot, i32 1
  %limit = load i64, ptr %limit.at
  %fits = icmp ult i64 %bytes, %limit
  br i1 %fits, label %reuse, label %enlarge
reuse:
  %address = load ptr, ptr %address.at
  %answer.at = call ptr @answer_of(ptr %call)
  store ptr %address, ptr %answer.at
  ret void
enlarge:
  %grow.at = getelementptr %State, ptr %state, i32 0, i32 8
  %grow = load ptr, ptr %grow.at
  call void %grow(ptr %call, i64 %slot, i64 %bytes, i64 %kept)
  ret void
}

; Add a row of four words and then `count` more. Return whether that succeeded.
define internal i1 @append(ptr %call, i64 %kernel, i64 %extent, i64 %first, i64 %second,
                           ptr %words, i64 %count) {
entry:
  %state = call ptr @state_of(ptr %call)
  %width.at = getelementptr %State, ptr %state, i32 0, i32 1
  %used.at = getelementptr %State, ptr %state, i32 0, i32 2
  %most.at = getelementptr %State, ptr %state, i32 0, i32 3
  %commands = load ptr, ptr %state
  %width = load i64, ptr %width.at
  %used = load i64, ptr %used.at
  %most = load i64, ptr %most.at
  %start = mul i64 %used, %width
  %row = getelementptr i64, ptr %commands, i64 %start
  %extent.at = getelementptr i64, ptr %row, i64 1
  %first.at = getelementptr i64, ptr %row, i64 2
  %second.at = getelementptr i64, ptr %row, i64 3
  %rest = getelementptr i64, ptr %row, i64 4
  store i64 %kernel, ptr %row
  store i64 %extent, ptr %extent.at
  store i64 %first, ptr %first.at
  store i64 %second, ptr %second.at
  %bytes = mul i64 %count, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %rest, ptr %words, i64 %bytes, i1 false)
  %next = add i64 %used, 1
  store i64 %next, ptr %used.at
  %has_room = icmp slt i64 %next, %most
  br i1 %has_room, label %done, label %full
done:
  ret i1 true
full:
  %drain.at = getelementptr %State, ptr %state, i32 0, i32 9
  %drain = load ptr, ptr %drain.at
  call void %drain(ptr %call)
  %answer.at = call ptr @answer_of(ptr %call)
  %answer = load i64, ptr %answer.at
  store i64 0, ptr %answer.at
  %is_drained = icmp ne i64 %answer, 0
  ret i1 %is_drained
}

define void @onnxc_launch(ptr %call, i64 %kernel, i64 %blocks, i64 %failures, ptr %words) {
entry:
  %has_blocks = icmp sgt i64 %blocks, 0
  br i1 %has_blocks, label %list, label %done
list:
  %state = call ptr @state_of(ptr %call)
  %counts.at = getelementptr %State, ptr %state, i32 0, i32 5
  %fault.at = getelementptr %State, ptr %state, i32 0, i32 6
  %counts = load ptr, ptr %counts.at
  %fault = load i64, ptr %fault.at
  %count.at = getelementptr i64, ptr %counts, i64 %kernel
  %count = load i64, ptr %count.at
  %is_listed = call i1 @append(ptr %call, i64 %kernel, i64 %blocks, i64 %fault, i64 %failures,
                               ptr %words, i64 %count)
  br i1 %is_listed, label %done, label %failed
done:
  call void @succeed(ptr %call)
  ret void
failed:
  ret void
}

; A graph takes a copy as one row of a matrix, whose pitch has a limit. So a long one is cut.
define void @onnxc_copy(ptr %call, i64 %target, i64 %source, i64 %bytes) {
entry:
  %state = call ptr @state_of(ptr %call)
  %longest.at = getelementptr %State, ptr %state, i32 0, i32 7
  %longest = load i64, ptr %longest.at
  br label %test
test:
  %start = phi i64 [ 0, %entry ], [ %end, %list ]
  %rest = sub i64 %bytes, %start
  %has_rest = icmp sgt i64 %rest, 0
  br i1 %has_rest, label %list, label %done
list:
  %size = call i64 @llvm.smin.i64(i64 %rest, i64 %longest)
  %to = add i64 %target, %start
  %from = add i64 %source, %start
  %end = add i64 %start, %size
  %is_listed = call i1 @append(ptr %call, i64 -1, i64 %size, i64 %to, i64 %from, ptr %call, i64 0)
  br i1 %is_listed, label %test, label %failed
done:
  call void @succeed(ptr %call)
  ret void
failed:
  ret void
}
