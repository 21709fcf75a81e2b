; The count of running calls. Each needs a core, which the pool's workers must leave to it.
;
; A caller that has returned counts for a moment longer, since it is likely to call again. The
; counts only steer the pool, so a stale one costs time but never a result.

@callers = internal global i64 0, align 128
@recent_callers = internal global i64 0, align 128 ; when one last left others behind, with itself
@last_return = internal global i64 0               ; the microsecond of that

declare i64 @llvm.smax.i64(i64, i64)

; Call a model's entry point. Calls of one thread are not counted, so they share no memory here.
define weak i32 @onnxc_call(ptr %code, ptr %call, ptr %weights, ptr %inputs, ptr %outputs) {
entry:
  %threads.at = getelementptr i64, ptr %call, i64 1
  %threads = load i64, ptr %threads.at
  %is_counted = icmp sgt i64 %threads, 1
  br i1 %is_counted, label %enter, label %run
enter:
  atomicrmw add ptr @callers, i64 1 monotonic
  br label %run
run:
  %status = call i32 %code(ptr %call, ptr %weights, ptr %inputs, ptr %outputs)
  br i1 %is_counted, label %leave, label %done
leave: ; the count is already 0 in a child that was forked during this call
  %count = atomicrmw usub_sat ptr @callers, i64 1 monotonic
  %has_company = icmp sgt i64 %count, 1
  br i1 %has_company, label %linger, label %done
linger:
  %now = call i64 @microseconds()
  store atomic i64 %now, ptr @last_return monotonic, align 8
  store atomic i64 %count, ptr @recent_callers release, align 8
  br label %done
done:
  ret i32 %status
}

; Return how many cores the callers need, with the one that asks. A lone caller reads no clock.
define internal i64 @count_callers() {
entry:
  %counted = load atomic i64, ptr @callers monotonic, align 8
  %running = call i64 @llvm.smax.i64(i64 %counted, i64 1)
  %recent = load atomic i64, ptr @recent_callers acquire, align 8
  %were_more = icmp sgt i64 %recent, %running
  br i1 %were_more, label %date, label %done
date:
  %then = load atomic i64, ptr @last_return monotonic, align 8
  %now = call i64 @microseconds()
  %age = sub i64 %now, %then
  %is_fresh = icmp ult i64 %age, 250 ; and not if the clock was set back
  br i1 %is_fresh, label %done, label %forget
forget:
  store atomic i64 0, ptr @recent_callers monotonic, align 8
  br label %done
done:
  %count = phi i64 [ %running, %entry ], [ %recent, %date ], [ %running, %forget ]
  ret i64 %count
}

define internal void @forget_callers() {
  store i64 0, ptr @callers
  store i64 0, ptr @recent_callers
  ret void
}
