; The thread pool: one for all models. Its functions are weak, so exported models share it too.
;
; The caller takes a job's first seat, and invites an idle worker to each of the others, in order,
; so that a thread meets the same data from one kernel to the next. If too few are idle, the job
; goes on a list, where workers find it once they are free. A caller waits only for those who came.
;
; Callers and workers together are no more than the cores. The `room` that the callers leave goes
; to the workers with the lowest numbers, and the others fall asleep.

%Worker = type { ptr, i32, [116 x i8], [128 x i8] } ; invitation, asleep, -, monitor

; An invitation is a seat, null while the worker is idle, and the worker itself while it is busy.
@workers = internal global [255 x %Worker] zeroinitializer, align 128
@started = internal global i64 0, align 128
@open_jobs = internal global ptr null, align 128
@room_for_volunteers = internal global i64 0 ; as the caller that last listed a job saw it
@list_is_locked = internal global i32 0, align 128

declare ptr @memset(ptr, i32, i64)

define weak i32 @onnxc_parallel_for(ptr %call, ptr %kernel, ptr %arguments, i64 %tasks) {
entry:
  %job = alloca %Job, align 128
  %threads.at = getelementptr i64, ptr %call, i64 1
  %allowed = load i64, ptr %threads.at
  %useful = call i64 @llvm.smin.i64(i64 %allowed, i64 %tasks)
  %wants_help = icmp sgt i64 %useful, 1
  br i1 %wants_help, label %weigh, label %alone
weigh:
  %callers = call i64 @count_callers()
  %cores = call i64 @count_cores(ptr %call, i64 %allowed)
  %room = sub i64 %cores, %callers
  %possible = add i64 %room, 1
  %threads = call i64 @llvm.smin.i64(i64 %useful, i64 %possible)
  %is_parallel = icmp sgt i64 %threads, 1
  br i1 %is_parallel, label %together, label %alone
alone:
  %own_status = call i32 %kernel(ptr %arguments, i64 0, i64 %tasks, i64 0)
  ret i32 %own_status
together:
  %seats = alloca %Seat, i64 %threads, align 128
  %arguments.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %status.at = getelementptr %Job, ptr %job, i32 0, i32 6
  store ptr %kernel, ptr %job
  store ptr %arguments, ptr %arguments.at
  store i32 0, ptr %status.at
  call void @deal(ptr %job, i64 %tasks, ptr %seats, i64 %threads)
  call void @start_workers(i64 %threads, i64 %callers, i64 %room)
  %filled = call i64 @invite(ptr %seats, i64 %threads, i64 %room)
  %is_full = icmp eq i64 %filled, %threads
  br i1 %is_full, label %full, label %open
full:
  call void @work(ptr %seats)
  br label %finish
open:
  call void @list(ptr %job, i64 %filled, i64 %threads, i64 %room)
  call void @work(ptr %seats)
  call void @lock_list()
  call void @unlist(ptr %job)
  call void @unlock_list()
  br label %finish
finish:
  call void @await_workers(ptr %job, ptr %seats, i64 %filled)
  %status = load i32, ptr %status.at
  ret i32 %status
}

; A forked child has none of its parent's threads.
define weak void @onnxc_forget_workers() {
  %size = ptrtoint ptr getelementptr ([255 x %Worker], ptr null, i64 1) to i64
  call ptr @memset(ptr @workers, i32 0, i64 %size)
  store i64 0, ptr @started
  store ptr null, ptr @open_jobs
  store i32 0, ptr @list_is_locked
  call void @forget_callers()
  ret void
}

; --- The caller's side ---

define internal i64 @count_cores(ptr %call, i64 %threads) {
  %cores.at = getelementptr i64, ptr %call, i64 12
  %stated = load i64, ptr %cores.at
  %enough = call i64 @llvm.smax.i64(i64 %stated, i64 %threads)
  %cores = call i64 @llvm.smin.i64(i64 %enough, i64 256)
  ret i64 %cores
}

; Have enough workers for each caller to get this many threads, as far as there is room.
; A worker whose thread cannot be made never comes, and the others take its range.
define internal void @start_workers(i64 %threads, i64 %callers, i64 %room) {
entry:
  %helpers = sub i64 %threads, 1
  %wanted = mul i64 %helpers, %callers
  %needed = call i64 @llvm.smin.i64(i64 %wanted, i64 %room)
  br label %test
test:
  %count = load atomic i64, ptr @started monotonic, align 8
  %next = add i64 %count, 1
  %is_needed = icmp ult i64 %count, %needed
  br i1 %is_needed, label %claim, label %done
claim:
  %outcome = cmpxchg ptr @started, i64 %count, i64 %next monotonic monotonic
  %won = extractvalue { i64, i1 } %outcome, 1
  br i1 %won, label %start, label %test
start:
  %worker = getelementptr %Worker, ptr @workers, i64 %count
  call void @start_thread(ptr @serve, ptr %worker)
  br label %test
done:
  ret void
}

; Offer the seats to idle workers, and return how many are filled, counting the caller's.
define internal i64 @invite(ptr %seats, i64 %threads, i64 %room) {
entry:
  %existing = load atomic i64, ptr @started monotonic, align 8
  %count = call i64 @llvm.smin.i64(i64 %existing, i64 %room)
  br label %test
test:
  %number = phi i64 [ 0, %entry ], [ %next, %offer ], [ %next, %taken ]
  %filled = phi i64 [ 1, %entry ], [ %filled, %offer ], [ %fuller, %taken ]
  %has_worker = icmp ult i64 %number, %count
  %has_seat = icmp ult i64 %filled, %threads
  %more = and i1 %has_worker, %has_seat
  br i1 %more, label %offer, label %done
offer:
  %next = add i64 %number, 1
  %worker = getelementptr %Worker, ptr @workers, i64 %number
  %seat = getelementptr %Seat, ptr %seats, i64 %filled
  %worker.at = getelementptr %Seat, ptr %seat, i32 0, i32 3
  store ptr %worker, ptr %worker.at
  %is_invited = call i1 @swap_invitation(ptr %worker, ptr null, ptr %seat)
  br i1 %is_invited, label %taken, label %test
taken:
  call void @wake(ptr %worker)
  %fuller = add i64 %filled, 1
  br label %test
done:
  ret i64 %filled
}

define internal void @wake(ptr %worker) {
entry:
  %asleep = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %flag = load atomic i32, ptr %asleep seq_cst, align 4
  %is_asleep = icmp ne i32 %flag, 0
  br i1 %is_asleep, label %notify, label %done
notify:
  %monitor = getelementptr %Worker, ptr %worker, i64 0, i32 3
  call void @monitor_enter(ptr %monitor)
  store atomic i32 0, ptr %asleep seq_cst, align 4
  call void @monitor_leave(ptr %monitor)
  call void @monitor_notify(ptr %monitor)
  br label %done
done:
  ret void
}

; Wait for the workers to leave. After a moment, take back the invitations that are still open.
define internal void @await_workers(ptr %job, ptr %seats, i64 %filled) {
entry:
  %helpers.at = getelementptr %Job, ptr %job, i32 0, i32 8
  br label %test
test:
  %spins = phi i64 [ 0, %entry ], [ %spun, %spin ], [ %spun, %invited ]
  %helpers = load atomic i64, ptr %helpers.at acquire, align 8
  %is_done = icmp eq i64 %helpers, 0
  br i1 %is_done, label %done, label %spin
spin:
  %spun = call i64 @back_off(i64 %spins)
  %is_late = icmp eq i64 %spun, 16
  br i1 %is_late, label %invited, label %test
invited:
  %number = phi i64 [ 1, %spin ], [ %next, %revoke ], [ %next, %revoked ]
  %more = icmp ult i64 %number, %filled
  br i1 %more, label %revoke, label %test
revoke:
  %next = add i64 %number, 1
  %seat = getelementptr %Seat, ptr %seats, i64 %number
  %worker.at = getelementptr %Seat, ptr %seat, i32 0, i32 3
  %worker = load ptr, ptr %worker.at
  %is_revoked = call i1 @swap_invitation(ptr %worker, ptr %seat, ptr null)
  br i1 %is_revoked, label %revoked, label %invited
revoked:
  atomicrmw sub ptr %helpers.at, i64 1 monotonic
  br label %invited
done:
  ret void
}

define internal i1 @swap_invitation(ptr %worker, ptr %expected, ptr %new) {
  %outcome = cmpxchg ptr %worker, ptr %expected, ptr %new seq_cst seq_cst
  %won = extractvalue { ptr, i1 } %outcome, 1
  ret i1 %won
}

; Pause once, and return the new count of pauses.
define internal i64 @back_off(i64 %spins) {
entry:
  call void @relax()
  %spun = add i64 %spins, 1
  %is_long = icmp ugt i64 %spun, 4000
  br i1 %is_long, label %yield, label %done
yield: ; the other thread may be waiting for this very core
  call void @yield_core()
  br label %done
done:
  ret i64 %spun
}

; --- The list of jobs that have empty seats ---

define internal void @lock_list() {
entry:
  br label %try
try:
  %spins = phi i64 [ 0, %entry ], [ %spun, %spin ]
  %was_locked = atomicrmw xchg ptr @list_is_locked, i32 1 acquire
  %is_ours = icmp eq i32 %was_locked, 0
  br i1 %is_ours, label %done, label %spin
spin:
  %spun = call i64 @back_off(i64 %spins)
  br label %try
done:
  ret void
}

define internal void @unlock_list() {
  store atomic i32 0, ptr @list_is_locked release, align 4
  ret void
}

; Return the link that points to a job, or else the last one, which is null.
define internal ptr @link_to(ptr %job) {
entry:
  br label %test
test:
  %link = phi ptr [ @open_jobs, %entry ], [ %following, %test ]
  %listed = load ptr, ptr %link
  %following = getelementptr %Job, ptr %listed, i32 0, i32 10
  %is_found = icmp eq ptr %listed, %job
  %is_last = icmp eq ptr %listed, null
  %stops = or i1 %is_found, %is_last
  br i1 %stops, label %done, label %test
done:
  ret ptr %link
}

define internal void @list(ptr %job, i64 %filled, i64 %threads, i64 %room) {
  %helpers.at = getelementptr %Job, ptr %job, i32 0, i32 8
  %filled.at = getelementptr %Job, ptr %job, i32 0, i32 9
  %next.at = getelementptr %Job, ptr %job, i32 0, i32 10
  %empty = sub i64 %threads, %filled
  atomicrmw sub ptr %helpers.at, i64 %empty monotonic
  store i64 %filled, ptr %filled.at
  store ptr null, ptr %next.at
  call void @lock_list()
  store atomic i64 %room, ptr @room_for_volunteers monotonic, align 8
  %last = call ptr @link_to(ptr null)
  store atomic ptr %job, ptr %last monotonic, align 8
  call void @unlock_list()
  ret void
}

; The list is locked. The job may have left it already.
define internal void @unlist(ptr %job) {
entry:
  %link = call ptr @link_to(ptr %job)
  %listed = load ptr, ptr %link
  %is_listed = icmp eq ptr %listed, %job
  br i1 %is_listed, label %remove, label %done
remove:
  %next.at = getelementptr %Job, ptr %job, i32 0, i32 10
  %next = load ptr, ptr %next.at
  store atomic ptr %next, ptr %link monotonic, align 8
  br label %done
done:
  ret void
}

; Return an empty seat of the oldest job, or null.
define internal ptr @take_open_seat() {
entry:
  call void @lock_list()
  %job = load ptr, ptr @open_jobs
  %has_job = icmp ne ptr %job, null
  br i1 %has_job, label %sit, label %done
sit:
  %seats.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %count.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %helpers.at = getelementptr %Job, ptr %job, i32 0, i32 8
  %filled.at = getelementptr %Job, ptr %job, i32 0, i32 9
  %seats = load ptr, ptr %seats.at
  %count = load i64, ptr %count.at
  %filled = load i64, ptr %filled.at
  %seat = getelementptr %Seat, ptr %seats, i64 %filled
  %fuller = add i64 %filled, 1
  store i64 %fuller, ptr %filled.at
  atomicrmw add ptr %helpers.at, i64 1 monotonic
  %is_full = icmp eq i64 %fuller, %count
  br i1 %is_full, label %close, label %done
close:
  call void @unlist(ptr %job)
  br label %done
done:
  %taken = phi ptr [ null, %entry ], [ %seat, %sit ], [ %seat, %close ]
  call void @unlock_list()
  ret ptr %taken
}

; --- A worker's side ---

; A worker's life: spin for a fraction of a millisecond after each job, then sleep.
define internal ptr @serve(ptr %worker) {
entry:
  %monitor = getelementptr %Worker, ptr %worker, i64 0, i32 3
  call void @monitor_init(ptr %monitor)
  br label %poll
poll:
  %spins = phi i64 [ 0, %entry ], [ 0, %accept ], [ 0, %none ], [ 0, %run ], [ 0, %sleep ],
                   [ %spun, %spin ]
  %invitation = load atomic ptr, ptr %worker monotonic, align 8
  %open_job = load atomic ptr, ptr @open_jobs monotonic, align 8
  %room = load atomic i64, ptr @room_for_volunteers monotonic, align 8
  %first_unwanted = getelementptr %Worker, ptr @workers, i64 %room
  %is_invited = icmp ne ptr %invitation, null
  %is_open = icmp ne ptr %open_job, null
  %has_room = icmp ult ptr %worker, %first_unwanted
  %is_wanted = and i1 %is_open, %has_room
  %has_work = or i1 %is_invited, %is_wanted
  br i1 %has_work, label %accept, label %spin
accept:
  %is_busy = call i1 @swap_invitation(ptr %worker, ptr %invitation, ptr %worker)
  br i1 %is_busy, label %choose, label %poll
choose:
  br i1 %is_invited, label %run, label %volunteer
volunteer:
  %open_seat = call ptr @take_open_seat()
  %has_seat = icmp ne ptr %open_seat, null
  br i1 %has_seat, label %run, label %none
none:
  store atomic ptr null, ptr %worker release, align 8
  br label %poll
run: ; it is idle before the job ends, so that the caller's next kernel finds it so
  %seat = phi ptr [ %invitation, %choose ], [ %open_seat, %volunteer ]
  %job.at = getelementptr %Seat, ptr %seat, i32 0, i32 1
  %job = load ptr, ptr %job.at
  call void @work(ptr %seat)
  store atomic ptr null, ptr %worker release, align 8
  %helpers.at = getelementptr %Job, ptr %job, i32 0, i32 8
  atomicrmw sub ptr %helpers.at, i64 1 release
  br label %poll
spin:
  call void @relax()
  %spun = add i64 %spins, 1
  %is_long = icmp ugt i64 %spun, 20000
  br i1 %is_long, label %sleep, label %poll
sleep:
  call void @doze(ptr %worker)
  br label %poll
}

define internal void @doze(ptr %worker) {
entry:
  %asleep = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %monitor = getelementptr %Worker, ptr %worker, i64 0, i32 3
  call void @monitor_enter(ptr %monitor)
  store atomic i32 1, ptr %asleep seq_cst, align 4
  %invitation = load atomic ptr, ptr %worker seq_cst, align 8
  %is_idle = icmp eq ptr %invitation, null
  br i1 %is_idle, label %wait, label %done
wait:
  call void @monitor_wait(ptr %monitor)
  br label %done
done:
  store atomic i32 0, ptr %asleep seq_cst, align 4
  call void @monitor_leave(ptr %monitor)
  ret void
}
