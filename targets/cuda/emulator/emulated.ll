; What the intrinsics call, in the emulator. `runtime/cuda/emulator.ll` has the state.

@emulator_thread = external global i32
@emulator_block = external global i32
@emulator_site = external global i32
@emulator_limits = external global ptr
@emulator_shared = external global i8
@emulator_table = external global ptr

declare void @emulator_wait()
declare void @emulator_copy(ptr, ptr, i32)
declare void @emulator_commit_copies()
declare void @emulator_wait_copies(i32)
declare void @emulator_abandon(i64, i64, i64) cold noreturn

define internal i32 @nvvm.read.ptx.sreg.tid.x() alwaysinline {
  %thread = load i32, ptr @emulator_thread
  ret i32 %thread
}

define internal i32 @nvvm.read.ptx.sreg.ctaid.x() alwaysinline {
  %block = load i32, ptr @emulator_block
  ret i32 %block
}

define internal void @nvvm.barrier0() alwaysinline {
  call void @emulator_wait()
  ret void
}

define internal void @onnxc.unroll() alwaysinline {
  ret void
}

define internal void @onnxc.keep_rolled() alwaysinline {
  ret void
}

define internal ptr @onnxc.shared_memory() alwaysinline {
  ret ptr @emulator_shared
}

; A negative buffer is in shared memory, and comes with its size.
define internal void @onnxc.check(ptr %pointer, i64 %alignment, i64 %start, i64 %bytes,
                                  i64 %buffer, i64 %shared_size) alwaysinline {
entry:
  %is_shared = icmp slt i64 %buffer, 0
  br i1 %is_shared, label %bound, label %look_up
look_up:
  %limits = load ptr, ptr @emulator_limits
  %size.at = getelementptr i64, ptr %limits, i64 %buffer
  %global_size = load i64, ptr %size.at
  br label %bound
bound:
  %size = phi i64 [ %shared_size, %entry ], [ %global_size, %look_up ]
  %last = sub i64 %size, %bytes
  %is_too_small = icmp slt i64 %last, 0
  %is_past = icmp ugt i64 %start, %last
  %is_outside = or i1 %is_too_small, %is_past
  br i1 %is_outside, label %outside, label %align
align:
  %address = ptrtoint ptr %pointer to i64
  %excess = urem i64 %address, %alignment
  %is_aligned = icmp eq i64 %excess, 0
  br i1 %is_aligned, label %fine, label %misaligned
fine:
  ret void
outside:
  call void @emulator_abandon(i64 1, i64 %buffer, i64 %start)
  unreachable
misaligned:
  call void @emulator_abandon(i64 2, i64 %buffer, i64 %start)
  unreachable
}

define internal float @onnxc.widen_half(i16 %bits) alwaysinline {
  %half = bitcast i16 %bits to half
  %wide = fpext half %half to float
  ret float %wide
}

define internal i16 @onnxc.narrow_to_half(float %wide) alwaysinline {
  %half = fptrunc float %wide to half
  %bits = bitcast half %half to i16
  ret i16 %bits
}

define internal i32 @pair(i32 %low, i32 %high) alwaysinline {
  %upper = shl i32 %high, 16
  %word = or i32 %upper, %low
  ret i32 %word
}

define internal i32 @onnxc.pair_f16(float %low, float %high) alwaysinline {
  %low.half = call i16 @onnxc.narrow_to_half(float %low)
  %high.half = call i16 @onnxc.narrow_to_half(float %high)
  %low.bits = zext i16 %low.half to i32
  %high.bits = zext i16 %high.half to i32
  %word = call i32 @pair(i32 %low.bits, i32 %high.bits)
  ret i32 %word
}

; To nearest, with ties to even. A NaN stays one.
define internal i32 @narrow_to_bfloat(float %x) alwaysinline {
  %bits = bitcast float %x to i32
  %kept = lshr i32 %bits, 16
  %odd = and i32 %kept, 1
  %half = add i32 %odd, 32767
  %up = add i32 %bits, %half
  %rounded = lshr i32 %up, 16
  %is_nan = fcmp uno float %x, %x
  %either = select i1 %is_nan, i32 32767, i32 %rounded
  ret i32 %either
}

define internal i32 @onnxc.pair_bf16(float %low, float %high) alwaysinline {
  %low.bits = call i32 @narrow_to_bfloat(float %low)
  %high.bits = call i32 @narrow_to_bfloat(float %high)
  %word = call i32 @pair(i32 %low.bits, i32 %high.bits)
  ret i32 %word
}

define internal float @onnxc.larger(float %a, float %b) alwaysinline {
  %is_less = fcmp olt float %a, %b
  %is_nan = fcmp uno float %a, %a
  %loses = or i1 %is_less, %is_nan
  %larger = select i1 %loses, float %b, float %a
  ret float %larger
}

declare float @llvm.exp2.f32(float)

define internal float @onnxc.exp2(float %x) alwaysinline {
  %power = call float @llvm.exp2.f32(float %x)
  %is_subnormal = fcmp olt float %x, -126.0
  %flushed = select i1 %is_subnormal, float 0.0, float %power
  ret float %flushed
}

; To nearest, with ties away from zero. A NaN stays one.
define internal i32 @onnxc.round_to_tf32(float %x) alwaysinline {
  %bits = bitcast float %x to i32
  %up = add i32 %bits, 4096
  %is_nan = fcmp uno float %x, %x
  %either = select i1 %is_nan, i32 2147483647, i32 %up
  %rounded = and i32 %either, -8192
  ret i32 %rounded
}

define internal i32 @onnxc.increment(ptr %counter, i32 %limit) alwaysinline {
  %old = load i32, ptr %counter
  %next = add i32 %old, 1
  %wraps = icmp uge i32 %old, %limit
  %new = select i1 %wraps, i32 0, i32 %next
  store i32 %new, ptr %counter
  ret i32 %old
}

define internal void @copy_async(ptr %target, ptr %source, i32 %bytes, i1 %exists) alwaysinline {
  %from = select i1 %exists, ptr %source, ptr null
  call void @emulator_copy(ptr %target, ptr %from, i32 %bytes)
  ret void
}

define internal void @onnxc.commit_copies() alwaysinline {
  call void @emulator_commit_copies()
  ret void
}

; In a warp's instruction each lane puts its operands on a table, waits for the others, and takes
; what it needs. Tables alternate, since a lane may be at the next instruction by then.

define internal i64 @lane() alwaysinline {
  %thread = load i32, ptr @emulator_thread
  %lane = and i32 %thread, 31
  %wide = zext i32 %lane to i64
  ret i64 %wide
}

define internal i32 @onnxc.shuffle(i32 %word, i32 %from) alwaysinline {
  %table = load ptr, ptr @emulator_table
  %lane = call i64 @lane()
  %own = getelementptr i32, ptr %table, i64 %lane
  store i32 %word, ptr %own
  call void @emulator_wait()
  %source = and i32 %from, 31
  %other = getelementptr i32, ptr %table, i32 %source
  %moved = load i32, ptr %other
  ret i32 %moved
}
