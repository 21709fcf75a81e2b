; The operators that read strings, and the `python_step` service that runs them without the GIL.
;
;     ptr operator(ptr table, ptr attributes, ptr handles, i64 count, ptr last_axis)
;
; Each returns its result, in the table's memory, and stores the last axis's size if it decides that.
; If the table is then exhausted, the result means nothing.

; These mirror the structures in `operators.py` and `service.py`.
%Step = type { ptr, ptr, i64, i64 } ; operator or null, attributes, ranks of the input and the output
%Steps = type { ptr, ptr, ptr }     ; table, steps, the service for those that Python runs
%Automaton = type { ptr, i64, ptr, ptr } ; as in `automata.py`: classes, their last, starts, moves
%CaseMap = type { ptr, i64 }             ; the new codes of the first characters, and their count
%Normalizer = type { %CaseMap, %CaseMap, ptr } ; for results, for comparing, stop words or null
%Tokenizer = type {
  ptr, i64,  ; 0 automata, 1 how many are separators. With none, the only automaton finds tokens.
  i64, i64,  ; 2 the fewest characters in a token, 3 how many marks go on each side: 0 or 1
  ptr, i64   ; 4 the two marks, followed by the padding; 5 the padding's length
}
%Tensor = type { ptr, ptr } ; data, shape

declare i32 @llvm.fshl.i32(i32, i32, i32)

define i32 @onnxc_step(ptr %state, ptr %call, i64 %number, ptr %inputs, ptr %outputs) {
entry:
  %fields = load %Steps, ptr %state
  %table = extractvalue %Steps %fields, 0
  %steps = extractvalue %Steps %fields, 1
  %in_python = extractvalue %Steps %fields, 2
  %step.at = getelementptr %Step, ptr %steps, i64 %number
  %step = load %Step, ptr %step.at
  %operator = extractvalue %Step %step, 0
  %is_native = icmp ne ptr %operator, null
  br i1 %is_native, label %run, label %delegate
delegate:
  %answer = call i32 %in_python(ptr %call, i64 %number, ptr %inputs, ptr %outputs)
  ret i32 %answer
run:
  %attributes = extractvalue %Step %step, 1
  %input_rank = extractvalue %Step %step, 2
  %output_rank = extractvalue %Step %step, 3
  %input = load %Tensor, ptr %inputs
  %output = load %Tensor, ptr %outputs
  %handles = extractvalue %Tensor %input, 0
  %input_shape = extractvalue %Tensor %input, 1
  %output_shape = extractvalue %Tensor %output, 1
  %count = call i64 @element_count(ptr %input_shape, i64 %input_rank)
  %last = sub i64 %output_rank, 1
  %last_axis = getelementptr i64, ptr %output_shape, i64 %last
  %result = call ptr %operator(ptr %table, ptr %attributes, ptr %handles, i64 %count, ptr %last_axis)
  store ptr %result, ptr %outputs
  %is_spoilt = call i1 @is_exhausted(ptr %table)
  %stop = zext i1 %is_spoilt to i32
  ret i32 %stop
}

; --- StringNormalizer ---

define ptr @onnxc_normalize(ptr %table, ptr %normalizer, ptr %handles, i64 %count, ptr %last_axis) {
entry:
  %fold = getelementptr %Normalizer, ptr %normalizer, i32 0, i32 1
  %stop_words.at = getelementptr %Normalizer, ptr %normalizer, i32 0, i32 2
  %stop_words = load ptr, ptr %stop_words.at
  %has_stop_words = icmp ne ptr %stop_words, null
  %most = add i64 %count, 1
  %result = call ptr @allocate_words(ptr %table, i64 %most)
  %is_null = icmp eq ptr %result, null
  br i1 %is_null, label %done, label %start
start: ; "" stands in if all are dropped
  store i64 0, ptr %result
  br label %test
test:
  %number = phi i64 [ 0, %start ], [ %next, %look_up ], [ %next, %keep ]
  %kept = phi i64 [ 0, %start ], [ %kept, %look_up ], [ %one_more, %keep ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %read, label %finish
read:
  %next = add i64 %number, 1
  %handle.at = getelementptr i64, ptr %handles, i64 %number
  %handle = load i64, ptr %handle.at
  br i1 %has_stop_words, label %look_up, label %keep
look_up:
  %folded = call i64 @recase(ptr %table, ptr %fold, i64 %handle)
  %word = call ptr @entry_of(ptr %table, i64 %folded)
  %slot = call ptr @slot_like(ptr %stop_words, ptr %word)
  %listed = load ptr, ptr %slot
  %is_dropped = icmp ne ptr %listed, null
  br i1 %is_dropped, label %test, label %keep
keep:
  %changed = call i64 @recase(ptr %table, ptr %normalizer, i64 %handle)
  %changed.to = getelementptr i64, ptr %result, i64 %kept
  store i64 %changed, ptr %changed.to
  %one_more = add i64 %kept, 1
  br label %test
finish:
  %least = call i64 @llvm.umin.i64(i64 %count, i64 1)
  %size = call i64 @llvm.umax.i64(i64 %kept, i64 %least)
  store i64 %size, ptr %last_axis
  br label %done
done:
  ret ptr %result
}

; Return the handle of a string in another case. No character grows to more than twice its bytes.
define internal i64 @recase(ptr %table, ptr %map, i64 %handle) noinline {
entry:
  %fields = load %CaseMap, ptr %map
  %codes = extractvalue %CaseMap %fields, 0
  %mapped = extractvalue %CaseMap %fields, 1
  %changes_nothing = icmp eq i64 %mapped, 0
  br i1 %changes_nothing, label %unchanged, label %start
start:
  %found = call ptr @entry_of(ptr %table, i64 %handle)
  %string = load %Entry, ptr %found
  %text = extractvalue %Entry %string, 0
  %length = extractvalue %Entry %string, 1
  %end = getelementptr i8, ptr %text, i64 %length
  %most = shl i64 %length, 1
  %copy = call ptr @room(ptr %table, i64 %most)
  %is_null = icmp eq ptr %copy, null
  br i1 %is_null, label %unchanged, label %test
test:
  %from = phi ptr [ %text, %start ], [ %next, %write ]
  %to = phi ptr [ %copy, %start ], [ %further, %write ]
  %more = icmp ult ptr %from, %end
  br i1 %more, label %read, label %done
read:
  %character = call { i64, ptr } @read_character(ptr %from)
  %code = extractvalue { i64, ptr } %character, 0
  %next = extractvalue { i64, ptr } %character, 1
  %same = trunc i64 %code to i32
  %is_mapped = icmp ult i64 %code, %mapped
  br i1 %is_mapped, label %look_up, label %write
look_up:
  %other.at = getelementptr i32, ptr %codes, i64 %code
  %other = load i32, ptr %other.at
  br label %write
write:
  %new = phi i32 [ %same, %read ], [ %other, %look_up ]
  %further = call ptr @write_character(ptr %to, i32 %new)
  br label %test
done:
  %changed = call i64 @intern_written(ptr %table, ptr %copy, ptr %to)
  ret i64 %changed
unchanged:
  ret i64 %handle
}

; --- Tokenizer ---

; First list each string's tokens, after their count. A token has a byte at least.
define ptr @onnxc_tokenize(ptr %table, ptr %tokenizer, ptr %handles, i64 %count, ptr %last_axis) {
entry:
  %fields = load %Tokenizer, ptr %tokenizer
  %separators = extractvalue %Tokenizer %fields, 1
  %marks = extractvalue %Tokenizer %fields, 3
  %has_separators = icmp ne i64 %separators, 0
  %splitter = select i1 %has_separators, ptr @list_pieces, ptr @list_matches
  br label %weigh
weigh:
  %weighed = phi i64 [ 0, %entry ], [ %next_weighed, %add_length ]
  %most = phi i64 [ %count, %entry ], [ %higher, %add_length ]
  %more_lengths = icmp ult i64 %weighed, %count
  br i1 %more_lengths, label %add_length, label %allocate
add_length:
  %sample = call { ptr, i64 } @string_at(ptr %table, ptr %handles, i64 %weighed)
  %bytes = extractvalue { ptr, i64 } %sample, 1
  %higher = add i64 %most, %bytes
  %next_weighed = add i64 %weighed, 1
  br label %weigh
allocate:
  %lists = call ptr @allocate_words(ptr %table, i64 %most)
  %is_null = icmp eq ptr %lists, null
  br i1 %is_null, label %refuse, label %test
test:
  %number = phi i64 [ 0, %allocate ], [ %next, %split ]
  %list = phi ptr [ %lists, %allocate ], [ %list_end, %split ]
  %longest = phi i64 [ 0, %allocate ], [ %longer, %split ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %split, label %finish
split:
  %string = call { ptr, i64 } @string_at(ptr %table, ptr %handles, i64 %number)
  %text = extractvalue { ptr, i64 } %string, 0
  %length = extractvalue { ptr, i64 } %string, 1
  %end = getelementptr i8, ptr %text, i64 %length
  %tokens = getelementptr i64, ptr %list, i64 1
  %list_end = call ptr %splitter(ptr %table, ptr %tokenizer, i64 0, ptr %text, ptr %end, ptr %tokens)
  %listed_bytes = call i64 @distance(ptr %tokens, ptr %list_end)
  %listed = lshr i64 %listed_bytes, 3
  store i64 %listed, ptr %list
  %longer = call i64 @llvm.umax.i64(i64 %longest, i64 %listed)
  %next = add i64 %number, 1
  br label %test
finish: ; without any token there are no marks either
  %has_tokens = icmp ne i64 %longest, 0
  %both_marks = shl i64 %marks, 1
  %marked = add i64 %longest, %both_marks
  %width = select i1 %has_tokens, i64 %marked, i64 0
  store i64 %width, ptr %last_axis
  br i1 %has_tokens, label %pad, label %empty
pad:
  %result = call ptr @padded(ptr %table, ptr %tokenizer, ptr %lists, i64 %count, i64 %width)
  ret ptr %result
empty:
  ret ptr %lists
refuse:
  ret ptr null
}

; Return a matrix with a row for each list.
define internal ptr @padded(ptr %table, ptr %tokenizer, ptr %lists, i64 %count, i64 %width) {
entry:
  %fields = load %Tokenizer, ptr %tokenizer
  %marks = extractvalue %Tokenizer %fields, 3
  %opening.text = extractvalue %Tokenizer %fields, 4
  %padding.length = extractvalue %Tokenizer %fields, 5
  %closing.text = getelementptr i8, ptr %opening.text, i64 1
  %padding.text = getelementptr i8, ptr %opening.text, i64 2
  %opening = call i64 @intern(ptr %table, ptr %opening.text, i64 1)
  %closing = call i64 @intern(ptr %table, ptr %closing.text, i64 1)
  %padding = call i64 @intern(ptr %table, ptr %padding.text, i64 %padding.length)
  %is_marked = icmp ne i64 %marks, 0
  %follower = select i1 %is_marked, i64 %closing, i64 %padding
  %size = mul i64 %count, %width
  %with_spare = add i64 %size, 1 ; for the last row's follower
  %result = call ptr @allocate_words(ptr %table, i64 %with_spare)
  %is_null = icmp eq ptr %result, null
  br i1 %is_null, label %done, label %test
test:
  %number = phi i64 [ 0, %entry ], [ %next, %fill ]
  %list = phi ptr [ %lists, %entry ], [ %list_end, %fill ]
  %row = phi ptr [ %result, %entry ], [ %row_end, %fill ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %copy, label %done
copy:
  %listed = load i64, ptr %list
  %bytes = shl i64 %listed, 3
  %tokens = getelementptr i64, ptr %list, i64 1
  %list_end = getelementptr i64, ptr %tokens, i64 %listed
  %row_end = getelementptr i64, ptr %row, i64 %width
  %inside = getelementptr i64, ptr %row, i64 %marks
  %after = getelementptr i64, ptr %inside, i64 %listed
  store i64 %opening, ptr %row
  call void @llvm.memcpy.p0.p0.i64(ptr %inside, ptr %tokens, i64 %bytes, i1 false)
  store i64 %follower, ptr %after
  %next = add i64 %number, 1
  br label %fill
fill:
  %written = phi ptr [ %after, %copy ], [ %blank, %pad ]
  %blank = getelementptr i64, ptr %written, i64 1
  %is_short = icmp ult ptr %blank, %row_end
  br i1 %is_short, label %pad, label %test
pad:
  store i64 %padding, ptr %blank
  br label %fill
done:
  ret ptr %result
}

; Append the matches that are long enough to a list, and return its new end.
define internal ptr @list_matches(ptr %table, ptr %tokenizer, i64 %level,
                                  ptr %text, ptr %end, ptr %list) {
entry:
  %automaton = load ptr, ptr %tokenizer
  br label %search
search:
  %from = phi ptr [ %text, %entry ], [ %stop, %append ], [ %later, %skip ]
  %to = phi ptr [ %list, %entry ], [ %further, %append ], [ %to, %skip ]
  %match = call { ptr, ptr } @first_match(ptr %automaton, ptr %text, ptr %from, ptr %end)
  %start = extractvalue { ptr, ptr } %match, 0
  %stop = extractvalue { ptr, ptr } %match, 1
  %is_over = icmp eq ptr %start, %end
  br i1 %is_over, label %done, label %measure
measure:
  %is_token = call i1 @is_long_enough(ptr %tokenizer, ptr %start, ptr %stop)
  br i1 %is_token, label %append, label %skip
append:
  %further = call ptr @append_token(ptr %table, ptr %start, ptr %stop, ptr %to)
  br label %search
skip:
  %later = call ptr @after_character(ptr %start)
  br label %search
done:
  ret ptr %to
}

; The same for what lies between the separators from this level on, which each cut it further.
define internal ptr @list_pieces(ptr %table, ptr %tokenizer, i64 %level,
                                 ptr %text, ptr %end, ptr %list) {
entry:
  %fields = load %Tokenizer, ptr %tokenizer
  %automata = extractvalue %Tokenizer %fields, 0
  %separators = extractvalue %Tokenizer %fields, 1
  %automaton = getelementptr %Automaton, ptr %automata, i64 %level
  %deeper = add i64 %level, 1
  %is_kept = call i1 @is_long_enough(ptr %tokenizer, ptr %text, ptr %end)
  br i1 %is_kept, label %choose, label %drop
drop:
  ret ptr %list
choose:
  %is_token = icmp eq i64 %level, %separators
  br i1 %is_token, label %append, label %search
append:
  %longer = call ptr @append_token(ptr %table, ptr %text, ptr %end, ptr %list)
  ret ptr %longer
search:
  %from = phi ptr [ %text, %choose ], [ %later, %skip ]
  %to = phi ptr [ %list, %choose ], [ %further, %skip ]
  %match = call { ptr, ptr } @first_match(ptr %automaton, ptr %text, ptr %from, ptr %end)
  %start = extractvalue { ptr, ptr } %match, 0
  %stop = extractvalue { ptr, ptr } %match, 1
  %further = call ptr @list_pieces(ptr %table, ptr %tokenizer, i64 %deeper,
                                   ptr %from, ptr %start, ptr %to)
  %is_over = icmp eq ptr %start, %end
  br i1 %is_over, label %done, label %skip
skip: ; an empty separator takes a character with it, as in ONNX Runtime
  %is_empty = icmp eq ptr %start, %stop
  %second = call ptr @after_character(ptr %start)
  %later = select i1 %is_empty, ptr %second, ptr %stop
  br label %search
done:
  ret ptr %further
}

define internal ptr @append_token(ptr %table, ptr %start, ptr %stop, ptr %list) {
  %length = call i64 @distance(ptr %start, ptr %stop)
  %handle = call i64 @intern(ptr %table, ptr %start, i64 %length)
  store i64 %handle, ptr %list
  %further = getelementptr i64, ptr %list, i64 1
  ret ptr %further
}

define internal i1 @is_long_enough(ptr %tokenizer, ptr %start, ptr %stop) {
entry:
  %least.at = getelementptr %Tokenizer, ptr %tokenizer, i32 0, i32 2
  %least = load i64, ptr %least.at
  br label %test
test:
  %at = phi ptr [ %start, %entry ], [ %next, %step ]
  %lacking = phi i64 [ %least, %entry ], [ %fewer, %step ]
  %has_another = icmp ult ptr %at, %stop
  %needs_more = icmp ugt i64 %lacking, 1
  %goes_on = and i1 %has_another, %needs_more
  br i1 %goes_on, label %step, label %done
step:
  %next = call ptr @after_character(ptr %at)
  %fewer = sub i64 %lacking, 1
  br label %test
done:
  ret i1 %has_another
}

define internal ptr @after_character(ptr %at) {
  %character = call { i64, ptr } @read_character(ptr %at)
  %next = extractvalue { i64, ptr } %character, 1
  ret ptr %next
}

; Return the start and the stop of the leftmost longest match. If there is none, it starts at the end.
define internal { ptr, ptr } @first_match(ptr %automaton, ptr %text, ptr %from, ptr %end) alwaysinline {
entry:
  %fields = load %Automaton, ptr %automaton
  %classes = extractvalue %Automaton %fields, 0
  %last_code = extractvalue %Automaton %fields, 1
  %starts = extractvalue %Automaton %fields, 2
  %moves = extractvalue %Automaton %fields, 3
  br label %test
test:
  %start = phi ptr [ %from, %entry ], [ %later, %retry ]
  %is_over = icmp eq ptr %start, %end
  br i1 %is_over, label %done, label %begin
begin:
  %before.at = getelementptr i8, ptr %start, i64 -1
  %before = load i8, ptr %before.at
  %byte = zext i8 %before to i64
  %is_first = icmp eq ptr %start, %text
  %context = select i1 %is_first, i64 256, i64 %byte
  %initial.at = getelementptr i32, ptr %starts, i64 %context
  %initial = load i32, ptr %initial.at
  br label %step
step:
  %state = phi i32 [ %initial, %begin ], [ %successor, %move ]
  %at = phi ptr [ %start, %begin ], [ %following, %move ]
  %so_far = phi ptr [ null, %begin ], [ %longest, %move ]
  %has_character = icmp ult ptr %at, %end
  br i1 %has_character, label %classify, label %move
classify:
  %character = call { i64, ptr } @read_character(ptr %at)
  %code = extractvalue { i64, ptr } %character, 0
  %next = extractvalue { i64, ptr } %character, 1
  %listed = call i64 @llvm.umin.i64(i64 %code, i64 %last_code)
  %own_class.at = getelementptr i32, ptr %classes, i64 %listed
  %own_class = load i32, ptr %own_class.at
  br label %move
move:
  %class = phi i32 [ 0, %step ], [ %own_class, %classify ]
  %following = phi ptr [ %at, %step ], [ %next, %classify ]
  %column = getelementptr i32, ptr %moves, i32 %class
  %code_of_move.at = getelementptr i32, ptr %column, i32 %state
  %code_of_move = load i32, ptr %code_of_move.at
  %matches = trunc i32 %code_of_move to i1
  %successor = lshr i32 %code_of_move, 1
  %longest = select i1 %matches, ptr %at, ptr %so_far
  %is_alive = icmp ne i32 %successor, 0
  br i1 %is_alive, label %step, label %judge
judge:
  %has_match = icmp ne ptr %longest, null
  br i1 %has_match, label %done, label %retry
retry:
  %later = call ptr @after_character(ptr %start)
  br label %test
done:
  %stop = phi ptr [ %end, %test ], [ %longest, %judge ]
  %with_start = insertvalue { ptr, ptr } poison, ptr %start, 0
  %match = insertvalue { ptr, ptr } %with_start, ptr %stop, 1
  ret { ptr, ptr } %match
}

; --- MurmurHash3 ---

define ptr @onnxc_murmur(ptr %table, ptr %seed.at, ptr %handles, i64 %count, ptr %last_axis) {
entry:
  %seed = load i32, ptr %seed.at
  %result = call ptr @allocate_words(ptr %table, i64 %count)
  %is_null = icmp eq ptr %result, null
  br i1 %is_null, label %done, label %test
test:
  %number = phi i64 [ 0, %entry ], [ %next, %each ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %each, label %done
each:
  %string = call { ptr, i64 } @string_at(ptr %table, ptr %handles, i64 %number)
  %text = extractvalue { ptr, i64 } %string, 0
  %length = extractvalue { ptr, i64 } %string, 1
  %hash = call i32 @murmur(i32 %seed, ptr %text, i64 %length)
  %hash.to = getelementptr i32, ptr %result, i64 %number
  store i32 %hash, ptr %hash.to
  %next = add i64 %number, 1
  br label %test
done:
  ret ptr %result
}

; MurmurHash3_x86_32
define internal i32 @murmur(i32 %seed, ptr %text, i64 %length) {
entry:
  br label %absorb
absorb:
  %state = phi i32 [ %seed, %entry ], [ %stirred, %stir ]
  %from = phi ptr [ %text, %entry ], [ %next, %stir ]
  %left = phi i64 [ %length, %entry ], [ %less, %stir ]
  %loaded = load i32, ptr %from, align 1
  %bytes = call i64 @llvm.umin.i64(i64 %left, i64 4)
  %bits = shl i64 %bytes, 3
  %beyond = shl i64 -1, %bits
  %wide_mask = xor i64 %beyond, -1
  %mask = trunc i64 %wide_mask to i32
  %word = and i32 %loaded, %mask
  %scaled = mul i32 %word, u0xCC9E2D51
  %turned = call i32 @llvm.fshl.i32(i32 %scaled, i32 %scaled, i32 15)
  %scrambled = mul i32 %turned, u0x1B873593
  %mixed = xor i32 %state, %scrambled
  %is_whole = icmp eq i64 %bytes, 4
  br i1 %is_whole, label %stir, label %finish
stir:
  %rotated = call i32 @llvm.fshl.i32(i32 %mixed, i32 %mixed, i32 13)
  %times_five = mul i32 %rotated, 5
  %stirred = add i32 %times_five, u0xE6546B64
  %next = getelementptr i8, ptr %from, i64 4
  %less = sub i64 %left, 4
  br label %absorb
finish:
  %short_length = trunc i64 %length to i32
  %counted = xor i32 %mixed, %short_length
  %once = call i32 @avalanche(i32 %counted, i32 16, i32 u0x85EBCA6B)
  %twice = call i32 @avalanche(i32 %once, i32 13, i32 u0xC2B2AE35)
  %hash = call i32 @avalanche(i32 %twice, i32 16, i32 1)
  ret i32 %hash
}

define internal i32 @avalanche(i32 %state, i32 %shift, i32 %factor) {
  %high = lshr i32 %state, %shift
  %mixed = xor i32 %state, %high
  %product = mul i32 %mixed, %factor
  ret i32 %product
}
