; Runs a CUDA kernel's blocks in turn. Each thread has a stack, and runs until it must wait.
;
; A thread waits at a site: a barrier if that is positive, an instruction of its whole warp if
; negative, and the kernel's end if zero. All the threads concerned must come to the same one.

%Launch = type {   ; mirrors `_Launch` in `emulator.py`
  ptr, ptr, ptr,   ; 0 kernel, 1 arguments, 2 limits
  i32, i32, i64,   ; 3 blocks, 4 threads, 5 bytes of shared memory
  i32, ptr,        ; 6 whether to run backwards, 7 stacks
  [5 x i64]        ; 8 problem, buffer, offset, block, thread
}

; A thread's asynchronous copies that have not landed are in a ring, at the far end of its stack.
%Copy = type { ptr, ptr, i32, i32 }           ; target, source or null for zeros, bytes, group
%Copies = type { i8, i8, i32, [256 x %Copy] } ; the oldest, the next, the group that is open

@emulator_thread = global i32 0
@emulator_block = global i32 0
@emulator_site = global i32 0
@emulator_limits = global ptr null
@emulator_table = global ptr null

@tables = internal global [2 x [2048 x i8]] zeroinitializer, align 4096
@launch = internal global ptr null
@scheduler = internal global ptr null
@threads = internal global [1024 x ptr] zeroinitializer

declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define void @emulator_wait() {
  %thread = load i32, ptr @emulator_thread
  %saved = getelementptr ptr, ptr @threads, i32 %thread
  %scheduler = load ptr, ptr @scheduler
  call void @switch(ptr %saved, ptr %scheduler)
  ret void
}

define internal ptr @own_copies() alwaysinline {
  %launch = load ptr, ptr @launch
  %stacks.at = getelementptr %Launch, ptr %launch, i32 0, i32 7
  %stacks = load ptr, ptr %stacks.at
  %thread = load i32, ptr @emulator_thread
  %copies = getelementptr %Stack, ptr %stacks, i32 %thread
  ret ptr %copies
}

; A GPU may land a copy at any time up to its wait. So the target holds NaNs until then, which
; shows both a read that is too early and a copy that overwrites what is still being read.
define void @emulator_copy(ptr %target, ptr %source, i32 %bytes) {
entry:
  %size = zext i32 %bytes to i64
  call void @llvm.memset.p0.i64(ptr %target, i8 -1, i64 %size, i1 false)
  %copies = call ptr @own_copies()
  %next.at = getelementptr %Copies, ptr %copies, i32 0, i32 1
  %group.at = getelementptr %Copies, ptr %copies, i32 0, i32 2
  %next = load i8, ptr %next.at
  %group = load i32, ptr %group.at
  %with_target = insertvalue %Copy poison, ptr %target, 0
  %with_source = insertvalue %Copy %with_target, ptr %source, 1
  %with_bytes = insertvalue %Copy %with_source, i32 %bytes, 2
  %copy = insertvalue %Copy %with_bytes, i32 %group, 3
  %place = zext i8 %next to i32
  %copy.at = getelementptr %Copies, ptr %copies, i32 0, i32 3, i32 %place
  store %Copy %copy, ptr %copy.at
  %following = add i8 %next, 1
  store i8 %following, ptr %next.at
  %oldest = load i8, ptr %copies
  %is_full = icmp eq i8 %following, %oldest
  br i1 %is_full, label %full, label %done
full:
  call void @emulator_abandon(i64 5, i64 0, i64 0)
  unreachable
done:
  ret void
}

define void @emulator_commit_copies() {
  %copies = call ptr @own_copies()
  %group.at = getelementptr %Copies, ptr %copies, i32 0, i32 2
  %group = load i32, ptr %group.at
  %following = add i32 %group, 1
  store i32 %following, ptr %group.at
  ret void
}

; Land this thread's committed groups, except the `pending` latest.
define void @emulator_wait_copies(i32 %pending) {
entry:
  %copies = call ptr @own_copies()
  %next.at = getelementptr %Copies, ptr %copies, i32 0, i32 1
  %open.at = getelementptr %Copies, ptr %copies, i32 0, i32 2
  %next = load i8, ptr %next.at
  %open = load i32, ptr %open.at
  %first_kept = sub i32 %open, %pending
  br label %any
any:
  %oldest = load i8, ptr %copies
  %is_empty = icmp eq i8 %oldest, %next
  br i1 %is_empty, label %done, label %look
look:
  %place = zext i8 %oldest to i32
  %copy.at = getelementptr %Copies, ptr %copies, i32 0, i32 3, i32 %place
  %copy = load %Copy, ptr %copy.at
  %group = extractvalue %Copy %copy, 3
  %is_due = icmp slt i32 %group, %first_kept
  br i1 %is_due, label %land, label %done
land:
  %following = add i8 %oldest, 1
  store i8 %following, ptr %copies
  %target = extractvalue %Copy %copy, 0
  %source = extractvalue %Copy %copy, 1
  %bytes = extractvalue %Copy %copy, 2
  %size = zext i32 %bytes to i64
  %is_zeros = icmp eq ptr %source, null
  br i1 %is_zeros, label %clear, label %move
clear:
  call void @llvm.memset.p0.i64(ptr %target, i8 0, i64 %size, i1 false)
  br label %any
move:
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %size, i1 false)
  br label %any
done:
  ret void
}

define void @emulator_abandon(i64 %problem, i64 %buffer, i64 %offset) {
  call void @report(i64 %problem, i64 %buffer, i64 %offset)
  call void @emulator_wait()
  unreachable
}

define internal void @report(i64 %problem, i64 %buffer, i64 %offset) {
  %launch = load ptr, ptr @launch
  %block = load i32, ptr @emulator_block
  %thread = load i32, ptr @emulator_thread
  %wide_block = zext i32 %block to i64
  %wide_thread = zext i32 %thread to i64
  %with_problem = insertvalue [5 x i64] poison, i64 %problem, 0
  %with_buffer = insertvalue [5 x i64] %with_problem, i64 %buffer, 1
  %with_offset = insertvalue [5 x i64] %with_buffer, i64 %offset, 2
  %with_block = insertvalue [5 x i64] %with_offset, i64 %wide_block, 3
  %report = insertvalue [5 x i64] %with_block, i64 %wide_thread, 4
  %report.at = getelementptr %Launch, ptr %launch, i32 0, i32 8
  store [5 x i64] %report, ptr %report.at
  ret void
}

define internal i1 @has_problem(ptr %launch) alwaysinline {
  %problem.at = getelementptr %Launch, ptr %launch, i32 0, i32 8
  %problem = load i64, ptr %problem.at
  %has_problem = icmp ne i64 %problem, 0
  ret i1 %has_problem
}

; Return the number of the one that goes nth, of `count`.
define internal i32 @in_order(ptr %launch, i32 %n, i32 %count) alwaysinline {
  %backwards.at = getelementptr %Launch, ptr %launch, i32 0, i32 6
  %backwards = load i32, ptr %backwards.at
  %is_backwards = icmp ne i32 %backwards, 0
  %last = sub i32 %count, 1
  %mirrored = sub i32 %last, %n
  %number = select i1 %is_backwards, i32 %mirrored, i32 %n
  ret i32 %number
}

define internal void @run_thread() {
  %launch = load ptr, ptr @launch
  %arguments.at = getelementptr %Launch, ptr %launch, i32 0, i32 1
  %kernel = load ptr, ptr %launch
  %arguments = load ptr, ptr %arguments.at
  %copies = call ptr @own_copies()
  store { i8, i8, i32 } zeroinitializer, ptr %copies
  call void %kernel(ptr %arguments)
  store i32 0, ptr @emulator_site
  call void @emulator_wait()
  unreachable
}

; Run the warp that starts at this turn, up to a barrier or the end, and return that site.
define internal i32 @run_warp(ptr %launch, i32 %first, i32 %threads) {
entry:
  %end = add i32 %first, 32
  br label %round
round:
  %table = load ptr, ptr @emulator_table
  %is_first = icmp eq ptr %table, @tables
  %other = select i1 %is_first, ptr getelementptr (i8, ptr @tables, i64 2048), ptr @tables
  store ptr %other, ptr @emulator_table
  br label %resume
resume:
  %turn = phi i32 [ %first, %round ], [ %next, %agreed ]
  %expected = phi i32 [ 0, %round ], [ %site, %agreed ]
  %thread = call i32 @in_order(ptr %launch, i32 %turn, i32 %threads)
  store i32 %thread, ptr @emulator_thread
  %saved.at = getelementptr ptr, ptr @threads, i32 %thread
  %saved = load ptr, ptr %saved.at
  call void @switch(ptr @scheduler, ptr %saved)
  %site = load i32, ptr @emulator_site
  %has_problem = call i1 @has_problem(ptr %launch)
  br i1 %has_problem, label %done, label %compare
compare:
  %leads = icmp eq i32 %turn, %first
  %follows = icmp eq i32 %site, %expected
  %agrees = or i1 %leads, %follows
  br i1 %agrees, label %agreed, label %diverged
agreed:
  %next = add i32 %turn, 1
  %more = icmp ult i32 %next, %end
  br i1 %more, label %resume, label %met
met:
  %is_warps = icmp slt i32 %site, 0
  br i1 %is_warps, label %round, label %done
diverged:
  %either = or i32 %site, %expected
  %in_warp = icmp slt i32 %either, 0
  %problem = select i1 %in_warp, i64 4, i64 3
  call void @report(i64 %problem, i64 0, i64 0)
  br label %done
done:
  ret i32 %site
}

define internal void @run_block(ptr %launch) {
entry:
  %threads.at = getelementptr %Launch, ptr %launch, i32 0, i32 4
  %shared.at = getelementptr %Launch, ptr %launch, i32 0, i32 5
  %stacks.at = getelementptr %Launch, ptr %launch, i32 0, i32 7
  %threads = load i32, ptr %threads.at
  %shared = load i64, ptr %shared.at
  %stacks = load ptr, ptr %stacks.at
  ; Shared memory starts as NaNs, so that reading it too early shows.
  call void @llvm.memset.p0.i64(ptr @emulator_shared, i8 -1, i64 %shared, i1 false)
  br label %start
start:
  %thread = phi i32 [ 0, %entry ], [ %following, %start ]
  %following = add i32 %thread, 1
  %top = getelementptr %Stack, ptr %stacks, i32 %following
  %frame = call ptr @new_frame(ptr %top, ptr @run_thread)
  %saved.at = getelementptr ptr, ptr @threads, i32 %thread
  store ptr %frame, ptr %saved.at
  %more_threads = icmp ult i32 %following, %threads
  br i1 %more_threads, label %start, label %phase
phase:
  br label %warp
warp:
  %first = phi i32 [ 0, %phase ], [ %next, %agreed ]
  %expected = phi i32 [ 0, %phase ], [ %site, %agreed ]
  %site = call i32 @run_warp(ptr %launch, i32 %first, i32 %threads)
  %has_problem = call i1 @has_problem(ptr %launch)
  br i1 %has_problem, label %done, label %compare
compare:
  %leads = icmp eq i32 %first, 0
  %follows = icmp eq i32 %site, %expected
  %agrees = or i1 %leads, %follows
  br i1 %agrees, label %agreed, label %diverged
agreed:
  %next = add i32 %first, 32
  %more_warps = icmp ult i32 %next, %threads
  br i1 %more_warps, label %warp, label %met
met:
  %is_barrier = icmp ne i32 %site, 0
  br i1 %is_barrier, label %phase, label %done
diverged:
  call void @report(i64 3, i64 0, i64 0)
  br label %done
done:
  ret void
}

define void @emulator_launch(ptr %launch) {
entry:
  %limits.at = getelementptr %Launch, ptr %launch, i32 0, i32 2
  %blocks.at = getelementptr %Launch, ptr %launch, i32 0, i32 3
  %limits = load ptr, ptr %limits.at
  %blocks = load i32, ptr %blocks.at
  store ptr %launch, ptr @launch
  store ptr %limits, ptr @emulator_limits
  br label %run
run:
  %turn = phi i32 [ 0, %entry ], [ %next, %run ]
  %block = call i32 @in_order(ptr %launch, i32 %turn, i32 %blocks)
  store i32 %block, ptr @emulator_block
  call void @run_block(ptr %launch)
  %next = add i32 %turn, 1
  %is_last = icmp uge i32 %next, %blocks
  %has_problem = call i1 @has_problem(ptr %launch)
  %stops = or i1 %is_last, %has_problem
  br i1 %stops, label %done, label %run
done:
  ret void
}
