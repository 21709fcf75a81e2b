; Threads and time on Linux and macOS. A monitor is a mutex with a condition, in 128 bytes.

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(i64)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @sched_yield()
declare i64 @time(ptr)
declare i32 @gettimeofday(ptr, ptr)

; Start a thread that nobody will join, if the system allows one.
define internal void @start_thread(ptr %function, ptr %argument) {
entry:
  %handle = alloca i64
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr %function, ptr %argument)
  %is_running = icmp eq i32 %error, 0
  br i1 %is_running, label %detach, label %done
detach:
  %thread = load i64, ptr %handle
  call i32 @pthread_detach(i64 %thread)
  br label %done
done:
  ret void
}

define internal void @yield_core() {
  call i32 @sched_yield()
  ret void
}

define internal void @monitor_init(ptr %monitor) {
  %condition = getelementptr i8, ptr %monitor, i64 64
  call i32 @pthread_mutex_init(ptr %monitor, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret void
}

define internal void @monitor_enter(ptr %monitor) {
  call i32 @pthread_mutex_lock(ptr %monitor)
  ret void
}

define internal void @monitor_leave(ptr %monitor) {
  call i32 @pthread_mutex_unlock(ptr %monitor)
  ret void
}

define internal void @monitor_wait(ptr %monitor) {
  %condition = getelementptr i8, ptr %monitor, i64 64
  call i32 @pthread_cond_wait(ptr %condition, ptr %monitor)
  ret void
}

define internal void @monitor_notify(ptr %monitor) {
  %condition = getelementptr i8, ptr %monitor, i64 64
  call i32 @pthread_cond_signal(ptr %condition)
  ret void
}

define internal i64 @seconds() {
  %now = call i64 @time(ptr null)
  ret i64 %now
}

define internal i64 @microseconds() {
  %time = alloca [2 x i64]
  call i32 @gettimeofday(ptr %time, ptr null)
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %narrow = load i32, ptr %fraction.at ; on macOS, that is all of it
  %fraction = zext i32 %narrow to i64
  %whole = mul i64 %seconds, 1000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}
