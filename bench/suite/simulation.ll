; The clock is read natively, so that no time in the simulator counts. It is the thread's own.

@left = global i64 0
@outside = global i64 0
@service = global ptr null

declare i32 @clock_gettime(i32, ptr)

define internal i64 @clock() {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 $clock, ptr %time)
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}

; Run claims, which each have three words: first, last, and how long that took. Each simulated
; thread would have its own scratch memory at hand, so all use the first's.
define void @timed(ptr %kernel, ptr %arguments, ptr %claims, i64 %count) {
entry:
  %began = call i64 @clock()
  br label %each
each:
  %number = phi i64 [ 0, %entry ], [ %next, %each ]
  %start = phi i64 [ %began, %entry ], [ %end, %each ]
  %first.at = getelementptr [3 x i64], ptr %claims, i64 %number, i64 0
  %last.at = getelementptr [3 x i64], ptr %claims, i64 %number, i64 1
  %elapsed.at = getelementptr [3 x i64], ptr %claims, i64 %number, i64 2
  %first = load i64, ptr %first.at
  %last = load i64, ptr %last.at
  call i32 %kernel(ptr %arguments, i64 %first, i64 %last, i64 0)
  %end = call i64 @clock()
  %elapsed = sub i64 %end, %start
  store i64 %elapsed, ptr %elapsed.at
  %next = add i64 %number, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %each, label %done
done:
  ret void
}

define i32 @nothing() {
  ret i32 0
}

; Call the service, and note how long the model ran since the last time.
define i32 @parallel_for(ptr %call, ptr %kernel, ptr %arguments, i64 %tasks) {
  %entered = call i64 @clock()
  %left = load i64, ptr @left
  %outside = sub i64 %entered, %left
  store i64 %outside, ptr @outside
  %service = load ptr, ptr @service
  call void %service(ptr %call, ptr %kernel, ptr %arguments, i64 %tasks)
  %now = call i64 @clock()
  store i64 %now, ptr @left
  ret i32 0
}
