; The memory of one call: numbered slots that grow on demand. The call's state points to them,
; and the word before them counts the calls, with its sign set while a slot holds an outlier.
;
; An outlier is a large request, far above the recent ones. Its slot has a block but no capacity,
; and is emptied when the call ends. If such requests go on, they are no longer outliers.
;
; The large block of a dropped output becomes a spare. `free` would return it to the system, and
; every call would fault its pages in anew. Since batches vary, its own slot takes a spare back for
; as little as a quarter of its size. Another output must nearly fill it, as that one may be kept.
; Spares last until a large request finds none that fits, or until any model trims its slots.

%Slot = type { ptr, ptr, i64, i64 } ; block, its aligned start, capacity, most bytes asked of late
%Header = type { i64, i64, i64 } ; a block's size, or 0 if it must not be kept; its era; its slot

@spares = internal global [32 x ptr] zeroinitializer
@era = internal global i64 0

declare ptr @malloc(i64)
declare void @free(ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare i64 @llvm.umax.i64(i64, i64)

define ptr @onnxc_reserve(ptr %call, i64 %number, i64 %bytes, i64 %kept) {
entry:
  %state.at = getelementptr ptr, ptr %call, i64 4
  %slots = load ptr, ptr %state.at
  %block.at = getelementptr %Slot, ptr %slots, i64 %number, i32 0
  %start.at = getelementptr %Slot, ptr %slots, i64 %number, i32 1
  %capacity.at = getelementptr %Slot, ptr %slots, i64 %number, i32 2
  %demand.at = getelementptr %Slot, ptr %slots, i64 %number, i32 3
  %demand = load i64, ptr %demand.at
  %most = call i64 @llvm.umax.i64(i64 %demand, i64 %bytes)
  store i64 %most, ptr %demand.at
  %start = load ptr, ptr %start.at
  %capacity = load i64, ptr %capacity.at
  %fits = icmp ult i64 %bytes, %capacity
  br i1 %fits, label %reuse, label %measure
reuse:
  ret ptr %start
measure: ; sizes saturate, so one this large stands for an overflow
  %is_possible = icmp ult i64 %bytes, 281474976710656
  br i1 %is_possible, label %allocate, label %refuse
allocate: ; a slot that keeps its contents doubles, so that appending to it stays linear
  %generous = add i64 %bytes, %kept
  %room = add i64 %generous, 1
  %padded = add i64 %generous, 88
  %block = call ptr @obtain_block(i64 %padded, i64 %number)
  %is_null = icmp eq ptr %block, null
  br i1 %is_null, label %refuse, label %move
move:
  %body = getelementptr %Header, ptr %block, i64 1
  %address = ptrtoint ptr %body to i64
  %negated = sub i64 0, %address
  %gap = and i64 %negated, 63
  %aligned = getelementptr i8, ptr %body, i64 %gap
  call ptr @memcpy(ptr %aligned, ptr %start, i64 %kept)
  %old = load ptr, ptr %block.at
  call void @free(ptr %old)
  store ptr %block, ptr %block.at
  store ptr %aligned, ptr %start.at
  %half = lshr i64 %bytes, 1
  %usual = call i64 @llvm.umax.i64(i64 %demand, i64 16777216)
  %is_outlier = icmp ugt i64 %half, %usual
  br i1 %is_outlier, label %lend, label %keep
keep:
  store i64 %room, ptr %capacity.at
  ret ptr %aligned
lend:
  store i64 0, ptr %block ; it is not to become a spare
  store i64 0, ptr %capacity.at
  %calls.at = getelementptr i64, ptr %slots, i64 -1
  %calls = load i64, ptr %calls.at
  %marked = or i64 %calls, -9223372036854775808
  store i64 %marked, ptr %calls.at
  ret ptr %aligned
refuse:
  ret ptr null
}

; Empty a slot, and return its block for the caller to free.
define ptr @onnxc_take(ptr %slots, i64 %number) {
  %block.at = getelementptr %Slot, ptr %slots, i64 %number, i32 0
  %capacity.at = getelementptr %Slot, ptr %slots, i64 %number, i32 2
  %block = load ptr, ptr %block.at
  store ptr null, ptr %block.at
  store i64 0, ptr %capacity.at
  ret ptr %block
}

; End a call, once its outputs are taken, so that a huge request does not hold memory for ever.
define void @onnxc_finish(ptr %slots, i64 %count) {
entry:
  %calls.at = getelementptr i64, ptr %slots, i64 -1
  %before = load i64, ptr %calls.at
  %after = add i64 %before, 1
  %calls = and i64 %after, 63
  store i64 %calls, ptr %calls.at
  %has_outlier = icmp slt i64 %before, 0
  br i1 %has_outlier, label %test, label %routine
test:
  %number = phi i64 [ 0, %entry ], [ %next, %judge ], [ %next, %release ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %judge, label %routine
judge:
  %next = add i64 %number, 1
  %capacity.at = getelementptr %Slot, ptr %slots, i64 %number, i32 2
  %capacity = load i64, ptr %capacity.at
  %is_lent = icmp eq i64 %capacity, 0
  br i1 %is_lent, label %release, label %test
release:
  %block = call ptr @onnxc_take(ptr %slots, i64 %number)
  call void @free(ptr %block)
  br label %test
routine:
  %is_due = icmp eq i64 %calls, 0
  br i1 %is_due, label %trim, label %done
trim:
  call void @onnxc_trim(ptr %slots, i64 %count)
  br label %done
done:
  ret void
}

; Free the slots whose demand since the last trim stayed below a quarter of their capacity.
; A second trim in a row therefore frees them all.
define void @onnxc_trim(ptr %slots, i64 %count) {
entry:
  call void @end_era()
  br label %test
test:
  %number = phi i64 [ 0, %entry ], [ %next, %judge ], [ %next, %release ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %judge, label %done
judge:
  %next = add i64 %number, 1
  %capacity.at = getelementptr %Slot, ptr %slots, i64 %number, i32 2
  %demand.at = getelementptr %Slot, ptr %slots, i64 %number, i32 3
  %capacity = load i64, ptr %capacity.at
  %demand = load i64, ptr %demand.at
  store i64 0, ptr %demand.at
  %quarter = lshr i64 %capacity, 2
  %is_idle = icmp ule i64 %demand, %quarter
  br i1 %is_idle, label %release, label %test
release:
  %block = call ptr @onnxc_take(ptr %slots, i64 %number)
  call void @free(ptr %block)
  br label %test
done:
  ret void
}

; Return a block that starts with a header, which counts among the bytes, or else null.
define internal ptr @obtain_block(i64 %bytes, i64 %slot) {
entry:
  %is_large = icmp uge i64 %bytes, 4194304
  br i1 %is_large, label %test, label %allocate
test:
  %number = phi i64 [ 0, %entry ], [ %next, %look ], [ %next, %put_back ]
  %more = icmp ult i64 %number, 32
  br i1 %more, label %look, label %make_room
look:
  %next = add i64 %number, 1
  %spare.at = getelementptr ptr, ptr @spares, i64 %number
  %spare = atomicrmw xchg ptr %spare.at, ptr null acquire
  %is_empty = icmp eq ptr %spare, null
  br i1 %is_empty, label %test, label %judge
judge:
  %size = load i64, ptr %spare
  %excess = sub i64 %size, %bytes ; which wraps if the spare is too small
  %owner.at = getelementptr %Header, ptr %spare, i64 0, i32 2
  %owner = load i64, ptr %owner.at
  %is_own = icmp eq i64 %owner, %slot
  %thrice = mul i64 %bytes, 3
  %quarter = lshr i64 %bytes, 2
  %slack = select i1 %is_own, i64 %thrice, i64 %quarter
  %fits = icmp ule i64 %excess, %slack
  br i1 %fits, label %date, label %put_back
put_back:
  %other = atomicrmw xchg ptr %spare.at, ptr %spare acq_rel
  call void @free(ptr %other)
  br label %test
make_room:
  call void @free_spares()
  br label %allocate
allocate:
  %fresh = call ptr @malloc(i64 %bytes)
  %is_null = icmp eq ptr %fresh, null
  br i1 %is_null, label %refuse, label %measure
measure:
  %kept = select i1 %is_large, i64 %bytes, i64 0
  store i64 %kept, ptr %fresh
  br label %date
date:
  %block = phi ptr [ %spare, %judge ], [ %fresh, %measure ]
  %era = load atomic i64, ptr @era monotonic, align 8
  %era.at = getelementptr %Header, ptr %block, i64 0, i32 1
  store i64 %era, ptr %era.at
  %slot.at = getelementptr %Header, ptr %block, i64 0, i32 2
  store i64 %slot, ptr %slot.at
  ret ptr %block
refuse:
  ret ptr null
}

; Keep a block as a spare, or free it.
define internal void @recycle_block(ptr %block) {
entry:
  %size = load i64, ptr %block
  %era.at = getelementptr %Header, ptr %block, i64 0, i32 1
  %then = load i64, ptr %era.at
  %now = load atomic i64, ptr @era monotonic, align 8
  %is_large = icmp ne i64 %size, 0
  %is_current = icmp eq i64 %then, %now
  %is_wanted = and i1 %is_large, %is_current
  br i1 %is_wanted, label %test, label %release
test:
  %number = phi i64 [ 0, %entry ], [ %next, %offer ]
  %more = icmp ult i64 %number, 32
  br i1 %more, label %offer, label %release
offer:
  %next = add i64 %number, 1
  %spare.at = getelementptr ptr, ptr @spares, i64 %number
  %outcome = cmpxchg ptr %spare.at, ptr null, ptr %block release monotonic
  %is_kept = extractvalue { ptr, i1 } %outcome, 1
  br i1 %is_kept, label %done, label %test
release:
  call void @free(ptr %block)
  br label %done
done:
  ret void
}

; Free the spares, and let no block that is now in use become one: its model may be gone by then.
define internal void @end_era() {
  atomicrmw add ptr @era, i64 1 monotonic
  call void @free_spares()
  ret void
}

define internal void @free_spares() {
entry:
  br label %test
test:
  %number = phi i64 [ 0, %entry ], [ %next, %look ], [ %next, %release ]
  %more = icmp ult i64 %number, 32
  br i1 %more, label %look, label %done
look:
  %next = add i64 %number, 1
  %spare.at = getelementptr ptr, ptr @spares, i64 %number
  %seen = load atomic ptr, ptr %spare.at monotonic, align 8
  %is_empty = icmp eq ptr %seen, null
  br i1 %is_empty, label %test, label %release
release:
  %spare = atomicrmw xchg ptr %spare.at, ptr null acquire
  call void @free(ptr %spare)
  br label %test
done:
  ret void
}
