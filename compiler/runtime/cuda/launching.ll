; Hands commands to NVIDIA's driver: as launches, as the nodes of a new graph, or as changes to the
; nodes of an old one. Each function returns the driver's status.

%Batch = type {     ; mirrors `_Batch` in `launching.py`
  ptr, i64, i64,    ; 0 commands, 1 their count, 2 words in a row
  ptr, ptr, ptr,    ; 3 a %Kernel for each kernel, 4 a %Copy, 5 where kernels' parameters point
  ptr, ptr,         ; 6 stream, 7 context
  ptr, ptr,         ; 8 graph, 9 its executable
  ptr, ptr          ; 10 its nodes, 11 the commands that it has now
}
; A command is a kernel, its blocks and its arguments, or else -1, bytes, a target and a source.
%Kernel = type {    ; a CUDA_KERNEL_NODE_PARAMS, and then the size of the arguments
  ptr, [7 x i32], ptr, [3 x ptr], i64  ; function, grid and block and shared bytes, parameters
}
%Side = type { [6 x i64], i64, [2 x i64], i64, i64 } ; 1 device address, 3 pitch
%Copy = type { %Side, %Side, [3 x i64] }             ; a CUDA_MEMCPY3D: source, target, extent

declare i32 @cuLaunchKernel(ptr, i32, i32, i32, i32, i32, i32, i32, ptr, ptr, ptr)
declare i32 @cuMemcpyDtoDAsync(i64, i64, i64, ptr)
declare i32 @cuGraphAddKernelNode(ptr, ptr, ptr, i64, ptr)
declare i32 @cuGraphAddMemcpyNode(ptr, ptr, ptr, i64, ptr, ptr)
declare i32 @cuGraphExecKernelNodeSetParams(ptr, ptr, ptr)
declare i32 @cuGraphExecMemcpyNodeSetParams(ptr, ptr, ptr, ptr)
declare i32 @memcmp(ptr, ptr, i64)
declare ptr @memcpy(ptr, ptr, i64)

; Call `action(batch, command, number)` for each command, until one fails.
define i32 @onnxc_for_each(ptr %batch, ptr %action) {
entry:
  %count.at = getelementptr %Batch, ptr %batch, i32 0, i32 1
  %count = load i64, ptr %count.at
  br label %test
test:
  %number = phi i64 [ 0, %entry ], [ %next, %act ]
  %status = phi i32 [ 0, %entry ], [ %result, %act ]
  %has_more = icmp slt i64 %number, %count
  %is_fine = icmp eq i32 %status, 0
  %goes_on = and i1 %has_more, %is_fine
  br i1 %goes_on, label %act, label %done
act:
  %command = call ptr @row(ptr %batch, i64 0, i64 %number)
  %result = call i32 %action(ptr %batch, ptr %command, i64 %number)
  %next = add i64 %number, 1
  br label %test
done:
  ret i32 %status
}

define i32 @onnxc_launch(ptr %batch, ptr %command, i64 %number) {
entry:
  %stream = call ptr @field(ptr %batch, i64 6)
  %is_copy = call i1 @is_copy(ptr %command)
  br i1 %is_copy, label %copy, label %launch
launch:
  %kernel = call ptr @described_kernel(ptr %batch, ptr %command)
  %blocks.at = getelementptr %Kernel, ptr %kernel, i32 0, i32 1, i32 0
  %threads.at = getelementptr %Kernel, ptr %kernel, i32 0, i32 1, i32 3
  %shared.at = getelementptr %Kernel, ptr %kernel, i32 0, i32 1, i32 6
  %parameters.at = getelementptr %Kernel, ptr %kernel, i32 0, i32 2
  %function = load ptr, ptr %kernel
  %blocks = load i32, ptr %blocks.at
  %threads = load i32, ptr %threads.at
  %shared = load i32, ptr %shared.at
  %parameters = load ptr, ptr %parameters.at
  %launched = call i32 @cuLaunchKernel(ptr %function, i32 %blocks, i32 1, i32 1, i32 %threads, i32 1,
                                       i32 1, i32 %shared, ptr %stream, ptr %parameters, ptr null)
  ret i32 %launched
copy:
  %bytes = call i64 @word(ptr %command, i64 1)
  %target = call i64 @word(ptr %command, i64 2)
  %source = call i64 @word(ptr %command, i64 3)
  %copied = call i32 @cuMemcpyDtoDAsync(i64 %target, i64 %source, i64 %bytes, ptr %stream)
  ret i32 %copied
}

; Each node depends on the one before it.
define i32 @onnxc_add_node(ptr %batch, ptr %command, i64 %number) {
entry:
  %graph = call ptr @field(ptr %batch, i64 8)
  %nodes = call ptr @field(ptr %batch, i64 10)
  %node.at = getelementptr ptr, ptr %nodes, i64 %number
  %previous.at = getelementptr ptr, ptr %node.at, i64 -1
  %follows = icmp ne i64 %number, 0
  %earlier = select i1 %follows, ptr %previous.at, ptr null
  %count = zext i1 %follows to i64
  %is_copy = call i1 @is_copy(ptr %command)
  br i1 %is_copy, label %copy, label %launch
launch:
  %kernel = call ptr @described_kernel(ptr %batch, ptr %command)
  %added = call i32 @cuGraphAddKernelNode(ptr %node.at, ptr %graph, ptr %earlier, i64 %count,
                                          ptr %kernel)
  ret i32 %added
copy:
  %context = call ptr @field(ptr %batch, i64 7)
  %sides = call ptr @described_copy(ptr %batch, ptr %command)
  %added_copy = call i32 @cuGraphAddMemcpyNode(ptr %node.at, ptr %graph, ptr %earlier, i64 %count,
                                               ptr %sides, ptr %context)
  ret i32 %added_copy
}

; Change a node of the executable, if its command is no longer the same.
define i32 @onnxc_update_node(ptr %batch, ptr %command, i64 %number) {
entry:
  %is_copy = call i1 @is_copy(ptr %command)
  br i1 %is_copy, label %compare, label %measure
measure:
  %own = call ptr @kernel_of(ptr %batch, ptr %command)
  %own_bytes.at = getelementptr %Kernel, ptr %own, i32 0, i32 4
  %own_bytes = load i64, ptr %own_bytes.at
  br label %compare
compare:
  %argument_bytes = phi i64 [ 16, %entry ], [ %own_bytes, %measure ]
  %bytes = add i64 %argument_bytes, 16
  %known = call ptr @row(ptr %batch, i64 11, i64 %number)
  %order = call i32 @memcmp(ptr %known, ptr %command, i64 %bytes)
  %is_same = icmp eq i32 %order, 0
  br i1 %is_same, label %same, label %changed
same:
  ret i32 0
changed:
  call ptr @memcpy(ptr %known, ptr %command, i64 %bytes)
  %executable = call ptr @field(ptr %batch, i64 9)
  %nodes = call ptr @field(ptr %batch, i64 10)
  %node = call ptr @field(ptr %nodes, i64 %number)
  br i1 %is_copy, label %copy, label %launch
launch:
  %kernel = call ptr @described_kernel(ptr %batch, ptr %command)
  %set = call i32 @cuGraphExecKernelNodeSetParams(ptr %executable, ptr %node, ptr %kernel)
  ret i32 %set
copy:
  %context = call ptr @field(ptr %batch, i64 7)
  %sides = call ptr @described_copy(ptr %batch, ptr %command)
  %set_copy = call i32 @cuGraphExecMemcpyNodeSetParams(ptr %executable, ptr %node, ptr %sides,
                                                       ptr %context)
  ret i32 %set_copy
}

; The driver copies a description and the arguments, so the next command may overwrite them.
define internal ptr @described_kernel(ptr %batch, ptr %command) {
  %kernel = call ptr @kernel_of(ptr %batch, ptr %command)
  %blocks.at = getelementptr %Kernel, ptr %kernel, i32 0, i32 1, i32 0
  %bytes.at = getelementptr %Kernel, ptr %kernel, i32 0, i32 4
  %wide_blocks = call i64 @word(ptr %command, i64 1)
  %blocks = trunc i64 %wide_blocks to i32
  store i32 %blocks, ptr %blocks.at
  %bytes = load i64, ptr %bytes.at
  %given = getelementptr i64, ptr %command, i64 2
  %arguments = call ptr @field(ptr %batch, i64 5)
  call ptr @memcpy(ptr %arguments, ptr %given, i64 %bytes)
  ret ptr %kernel
}

define internal ptr @described_copy(ptr %batch, ptr %command) {
  %copy = call ptr @field(ptr %batch, i64 4)
  %bytes = call i64 @word(ptr %command, i64 1)
  %target = call i64 @word(ptr %command, i64 2)
  %source = call i64 @word(ptr %command, i64 3)
  %source.at = getelementptr %Copy, ptr %copy, i32 0, i32 0, i32 1
  %source_pitch.at = getelementptr %Copy, ptr %copy, i32 0, i32 0, i32 3
  %target.at = getelementptr %Copy, ptr %copy, i32 0, i32 1, i32 1
  %target_pitch.at = getelementptr %Copy, ptr %copy, i32 0, i32 1, i32 3
  %width.at = getelementptr %Copy, ptr %copy, i32 0, i32 2, i32 0
  store i64 %source, ptr %source.at
  store i64 %bytes, ptr %source_pitch.at
  store i64 %target, ptr %target.at
  store i64 %bytes, ptr %target_pitch.at
  store i64 %bytes, ptr %width.at
  ret ptr %copy
}

define internal ptr @kernel_of(ptr %batch, ptr %command) {
  %kernels = call ptr @field(ptr %batch, i64 3)
  %number = load i64, ptr %command
  %kernel = getelementptr %Kernel, ptr %kernels, i64 %number
  ret ptr %kernel
}

define internal i1 @is_copy(ptr %command) {
  %kernel = load i64, ptr %command
  %is_copy = icmp slt i64 %kernel, 0
  ret i1 %is_copy
}

; Return a row of the table of commands that a field of the batch points to.
define internal ptr @row(ptr %batch, i64 %field, i64 %number) {
  %table = call ptr @field(ptr %batch, i64 %field)
  %width = call i64 @word(ptr %batch, i64 2)
  %start = mul i64 %number, %width
  %row = getelementptr i64, ptr %table, i64 %start
  ret ptr %row
}

define internal ptr @field(ptr %words, i64 %position) {
  %at = getelementptr ptr, ptr %words, i64 %position
  %field = load ptr, ptr %at
  ret ptr %field
}

define internal i64 @word(ptr %words, i64 %position) {
  %at = getelementptr i64, ptr %words, i64 %position
  %word = load i64, ptr %at
  ret i64 %word
}
