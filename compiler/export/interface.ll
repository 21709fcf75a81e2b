; The functions that the header declares. `interface.py` fills in the template's names.

%Given = type { ptr, i64, ptr }     ; the header's onnxc_tensor: data, rank, shape
%Tensor = type { ptr, ptr }         ; as the model's code has it: data, shape
%Input = type { i64, i64, ptr }     ; rank, its default's offset or -1, that default's shape
%Message = type { ptr, [$most_details x i8] } ; a format, and which detail each of its numbers is
%Context = type {
  [$call_words x i64],              ; 0 the call
  ptr, i64,                         ; 1 weights, 2 draws
  [$inputs x %Tensor],              ; 3
  [$outputs x %Tensor],             ; 4
  [$outputs x [$rank x i64]],       ; 5 the outputs' shapes
  [$outputs x ptr],                 ; 6 the blocks of the outputs that the caller has
  [1024 x i8],                      ; 7 the last error
  i64, [$slots x %Slot]             ; 8 and 9, as slots.ll has them
}

$constants

declare ptr @calloc(i64, i64)
declare i32 @memcmp(ptr, ptr, i64)
declare i32 @snprintf(ptr, i64, ptr, ...)

define ptr @${name}_open(ptr %path, i32 %threads) {
entry:
  br i1 $needs_amx, label %ask, label %map
ask:
  %has_amx = call i1 @gets_amx()
  br i1 %has_amx, label %map, label %fail
map:
  %weights = call ptr @map_weights(ptr %path)
  %has_weights = icmp ne ptr %weights, null
  br i1 %has_weights, label %allocate, label %fail
allocate:
  %size = ptrtoint ptr getelementptr (%Context, ptr null, i64 1) to i64
  %context = call ptr @calloc(i64 1, i64 %size)
  %has_context = icmp ne ptr %context, null
  br i1 %has_context, label %fill, label %unmap
fill:
  call void @watch_forks()
  %count = call i64 @thread_count(i32 %threads)
  %usual = call i64 @thread_count(i32 0)
  %cores = call i64 @llvm.umax.i64(i64 %count, i64 %usual)
  %weights.at = getelementptr %Context, ptr %context, i32 0, i32 1
  %draws = getelementptr %Context, ptr %context, i32 0, i32 2
  %slots = getelementptr %Context, ptr %context, i32 0, i32 9
  %threads.at = getelementptr i8, ptr %context, i64 $threads_offset
  %state.at = getelementptr i8, ptr %context, i64 $state_offset
  %reserve.at = getelementptr i8, ptr %context, i64 $reserve_offset
  %parallel_for.at = getelementptr i8, ptr %context, i64 $parallel_for_offset
  %draws.at = getelementptr i8, ptr %context, i64 $draws_offset
  %cores.at = getelementptr i8, ptr %context, i64 $cores_offset
  store ptr %weights, ptr %weights.at
  store i64 $version, ptr %context
  store i64 %count, ptr %threads.at
  store ptr %slots, ptr %state.at
  store ptr @onnxc_reserve, ptr %reserve.at
  store ptr @onnxc_parallel_for, ptr %parallel_for.at
  store ptr %draws, ptr %draws.at
  store i64 %cores, ptr %cores.at
  ret ptr %context
unmap:
  call void @unmap_file(ptr %weights, i64 $file_size)
  br label %fail
fail:
  ret ptr null
}

define i32 @${name}_run(ptr %context, ptr %given, ptr %results) {
entry:
  %weights.at = getelementptr %Context, ptr %context, i32 0, i32 1
  %inputs = getelementptr %Context, ptr %context, i32 0, i32 3
  %outputs = getelementptr %Context, ptr %context, i32 0, i32 4
  %error = getelementptr %Context, ptr %context, i32 0, i32 7
  %slots = getelementptr %Context, ptr %context, i32 0, i32 9
  %weights = load ptr, ptr %weights.at
  store i8 0, ptr %error
  %is_bound = call i1 @bind_inputs(ptr %given, ptr %inputs, ptr %weights)
  br i1 %is_bound, label %point, label %explain
point:
  %output = phi i64 [ 0, %entry ], [ %following, %point ]
  %shape = getelementptr %Context, ptr %context, i32 0, i32 5, i64 %output
  %shape.at = getelementptr %Tensor, ptr %outputs, i64 %output, i32 1
  store ptr %shape, ptr %shape.at
  %following = add i64 %output, 1
  %more = icmp ult i64 %following, $outputs
  br i1 %more, label %point, label %run
run:
  %code = load volatile ptr, ptr @model_entry ; the optimizer must not look into the bytes
  %status = call i32 @onnxc_call(ptr %code, ptr %context, ptr %weights, ptr %inputs, ptr %outputs)
  %is_fine = icmp eq i32 %status, 0
  br i1 %is_fine, label %collect, label %explain
collect:
  call void @hand_over(ptr %context, ptr %results)
  call void @onnxc_finish(ptr %slots, i64 $slots)
  ret i32 0
explain:
  %reason = phi i32 [ $wrong_shape, %entry ], [ %status, %run ]
  %index = sub i32 %reason, $lowest_status
  %message = getelementptr %Message, ptr @messages, i32 %index
  %format = load ptr, ptr %message
$details
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %error, i64 1024, ptr %format, $detail_arguments)
  ret i32 %reason
}

define ptr @${name}_error(ptr %context) {
  %error = getelementptr %Context, ptr %context, i32 0, i32 7
  ret ptr %error
}

define void @${name}_close(ptr %context) {
entry:
  %is_open = icmp ne ptr %context, null
  br i1 %is_open, label %release, label %done
release:
  %output = phi i64 [ 0, %entry ], [ %next, %release ]
  %block.at = getelementptr %Context, ptr %context, i32 0, i32 6, i64 %output
  %block = load ptr, ptr %block.at
  call void @free(ptr %block)
  %next = add i64 %output, 1
  %more = icmp ult i64 %next, $outputs
  br i1 %more, label %release, label %unmap
unmap:
  %weights.at = getelementptr %Context, ptr %context, i32 0, i32 1
  %slots = getelementptr %Context, ptr %context, i32 0, i32 9
  %weights = load ptr, ptr %weights.at
  call void @onnxc_trim(ptr %slots, i64 $slots)
  call void @onnxc_trim(ptr %slots, i64 $slots)
  call void @unmap_file(ptr %weights, i64 $file_size)
  call void @free(ptr %context)
  br label %done
done:
  ret void
}

define internal i64 @detail(ptr %context, ptr %message, i64 %position) {
  %which.at = getelementptr %Message, ptr %message, i32 0, i32 1, i64 %position
  %which = load i8, ptr %which.at
  %details = getelementptr i8, ptr %context, i64 $details_offset
  %detail.at = getelementptr i64, ptr %details, i8 %which
  %detail = load i64, ptr %detail.at
  ret i64 %detail
}

; The file ends with a tag, so that weights laid out for other code are refused.
define internal ptr @map_weights(ptr %path) {
entry:
  %file = call i32 @open_file(ptr %path)
  %is_open = icmp sge i32 %file, 0
  br i1 %is_open, label %measure, label %fail
measure:
  %size = call i64 @file_size(i32 %file)
  %is_whole = icmp eq i64 %size, $file_size
  br i1 %is_whole, label %map, label %close
map:
  %weights = call ptr @map_file(i32 %file, i64 $file_size)
  call void @close_file(i32 %file)
  %is_mapped = icmp ne ptr %weights, null
  br i1 %is_mapped, label %identify, label %fail
identify:
  %tag = getelementptr i8, ptr %weights, i64 $weights_size
  %order = call i32 @memcmp(ptr %tag, ptr $tag, i64 $tag_size)
  %is_ours = icmp eq i32 %order, 0
  br i1 %is_ours, label %done, label %unmap
done:
  ret ptr %weights
close:
  call void @close_file(i32 %file)
  br label %refuse
unmap:
  call void @unmap_file(ptr %weights, i64 $file_size)
  br label %refuse
refuse:
  %errno = call ptr @errno_place()
  store i32 22, ptr %errno ; EINVAL
  br label %fail
fail:
  ret ptr null
}

define internal i64 @thread_count(i32 %asked) {
  %allowed = call i32 @cpu_count()
  %is_given = icmp sgt i32 %asked, 0
  %chosen = select i1 %is_given, i32 %asked, i32 %allowed
  %wide = zext i32 %chosen to i64
  %some = call i64 @llvm.umax.i64(i64 %wide, i64 1)
  %count = call i64 @llvm.smin.i64(i64 %some, i64 $most_threads)
  ret i64 %count
}

define internal i1 @bind_inputs(ptr %given, ptr %inputs, ptr %weights) {
entry:
  br label %test
test:
  %number = phi i64 [ 0, %entry ], [ %next, %default ], [ %next, %bind ]
  %more = icmp ult i64 %number, $inputs
  br i1 %more, label %read, label %accept
read:
  %next = add i64 %number, 1
  %given.at = getelementptr %Given, ptr %given, i64 %number
  %declared.at = getelementptr %Input, ptr @inputs, i64 %number
  %data.to = getelementptr %Tensor, ptr %inputs, i64 %number, i32 0
  %shape.to = getelementptr %Tensor, ptr %inputs, i64 %number, i32 1
  %tensor = load %Given, ptr %given.at
  %declared = load %Input, ptr %declared.at
  %data = extractvalue %Given %tensor, 0
  %rank = extractvalue %Given %tensor, 1
  %shape = extractvalue %Given %tensor, 2
  %offset = extractvalue %Input %declared, 1
  %is_absent = icmp eq ptr %data, null
  %is_optional = icmp sge i64 %offset, 0
  %is_default = and i1 %is_absent, %is_optional
  br i1 %is_default, label %default, label %bind
default:
  %stored = getelementptr i8, ptr %weights, i64 %offset
  %stored_shape = extractvalue %Input %declared, 2
  store ptr %stored, ptr %data.to
  store ptr %stored_shape, ptr %shape.to
  br label %test
bind:
  store ptr %data, ptr %data.to
  store ptr %shape, ptr %shape.to
  %wanted = extractvalue %Input %declared, 0
  %has_rank = icmp eq i64 %rank, %wanted
  br i1 %has_rank, label %test, label %refuse
accept:
  ret i1 true
refuse:
  ret i1 false
}

; The previous outputs are freed only now, because they may have been this run's inputs.
define internal void @hand_over(ptr %context, ptr %results) {
entry:
  %slots = getelementptr %Context, ptr %context, i32 0, i32 9
  br label %each
each:
  %number = phi i64 [ 0, %entry ], [ %next, %each ]
  %block.at = getelementptr %Context, ptr %context, i32 0, i32 6, i64 %number
  %previous = load ptr, ptr %block.at
  call void @free(ptr %previous)
  %block = call ptr @onnxc_take(ptr %slots, i64 %number)
  store ptr %block, ptr %block.at
  %data.at = getelementptr %Context, ptr %context, i32 0, i32 4, i64 %number, i32 0
  %rank.at = getelementptr i64, ptr @output_ranks, i64 %number
  %shape = getelementptr %Context, ptr %context, i32 0, i32 5, i64 %number
  %data = load ptr, ptr %data.at
  %rank = load i64, ptr %rank.at
  %with_data = insertvalue %Given poison, ptr %data, 0
  %with_rank = insertvalue %Given %with_data, i64 %rank, 1
  %result = insertvalue %Given %with_rank, ptr %shape, 2
  %result.at = getelementptr %Given, ptr %results, i64 %number
  store %Given %result, ptr %result.at
  %next = add i64 %number, 1
  %more = icmp ult i64 %next, $outputs
  br i1 %more, label %each, label %done
done:
  ret void
}
