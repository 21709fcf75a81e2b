; The functions of `posix.ll`, for Windows. A monitor is a slim lock, and then a condition variable.

declare i32 @CloseHandle(ptr)
declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare i64 @GetTickCount64()
declare void @GetSystemTimePreciseAsFileTime(ptr)
declare i32 @SwitchToThread()
declare void @InitializeSRWLock(ptr)
declare void @AcquireSRWLockExclusive(ptr)
declare void @ReleaseSRWLockExclusive(ptr)
declare void @InitializeConditionVariable(ptr)
declare i32 @SleepConditionVariableSRW(ptr, ptr, i32, i32)
declare void @WakeConditionVariable(ptr)
declare i32 @rand_s(ptr)

define internal void @start_thread(ptr %function, ptr %argument) {
entry:
  %thread = call ptr @CreateThread(ptr null, i64 0, ptr %function, ptr %argument, i32 0, ptr null)
  %is_running = icmp ne ptr %thread, null
  br i1 %is_running, label %detach, label %done
detach:
  call i32 @CloseHandle(ptr %thread)
  br label %done
done:
  ret void
}

define internal void @yield_core() {
  call i32 @SwitchToThread()
  ret void
}

define internal void @monitor_init(ptr %monitor) {
  %condition = getelementptr ptr, ptr %monitor, i64 1
  call void @InitializeSRWLock(ptr %monitor)
  call void @InitializeConditionVariable(ptr %condition)
  ret void
}

define internal void @monitor_enter(ptr %monitor) {
  call void @AcquireSRWLockExclusive(ptr %monitor)
  ret void
}

define internal void @monitor_leave(ptr %monitor) {
  call void @ReleaseSRWLockExclusive(ptr %monitor)
  ret void
}

define internal void @monitor_wait(ptr %monitor) {
  %condition = getelementptr ptr, ptr %monitor, i64 1
  call i32 @SleepConditionVariableSRW(ptr %condition, ptr %monitor, i32 -1, i32 0) ; INFINITE
  ret void
}

define internal void @monitor_notify(ptr %monitor) {
  %condition = getelementptr ptr, ptr %monitor, i64 1
  call void @WakeConditionVariable(ptr %condition)
  ret void
}

define internal i64 @seconds() {
  %milliseconds = call i64 @GetTickCount64()
  %now = udiv i64 %milliseconds, 1000
  ret i64 %now
}

define internal i64 @microseconds() {
  %time = alloca i64
  call void @GetSystemTimePreciseAsFileTime(ptr %time)
  %tenths = load i64, ptr %time
  %now = udiv i64 %tenths, 10
  ret i64 %now
}

; POSIX's function, which a model calls for a seed. The size is a positive multiple of 4.
define i32 @getentropy(ptr %buffer, i64 %size) {
entry:
  br label %draw
draw:
  %filled = phi i64 [ 0, %entry ], [ %next, %draw ]
  %word = getelementptr i8, ptr %buffer, i64 %filled
  %error = call i32 @rand_s(ptr %word)
  %next = add i64 %filled, 4
  %is_fine = icmp eq i32 %error, 0
  %has_room = icmp ult i64 %next, %size
  %more = and i1 %is_fine, %has_room
  br i1 %more, label %draw, label %done
done:
  ret i32 %error
}
