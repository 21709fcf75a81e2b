; A table of strings: a hash set that gives each distinct string a handle.
;
; A string is UTF-8, in which surrogates count as characters. The byte before it and the 8 after it
; can be read. All of a table's memory comes from its blocks, and nothing moves until it is cleared.

%Entry = type { ptr, i64, i64, i64 } ; text, length, hash, handle
; This mirrors the structure in `table.py`.
%Table = type {
  ptr, i64, i64,  ; 0 a parent whose strings come first, 1 its count, 2 the seed of the hash
  ptr, i64, i64,  ; 3 entries, 4 their count, 5 the most that fit
  ptr, i64,       ; 6 slots that point to entries, 7 the shift from a hash to its slot
  ptr, ptr, i64,  ; 8 the latest block, which points to the one before; 9 its free part, 10 the size
  i64             ; 11 whether memory ran out, which makes any handle since then meaningless
}

declare ptr @malloc(i64)
declare void @free(ptr)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare i8 @llvm.ctlz.i8(i8, i1)
declare i64 @llvm.ctlz.i64(i64, i1)
declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.umin.i64(i64, i64)

; --- Memory ---

; Return the free part, with room for this many bytes, or null.
define internal ptr @room(ptr %table, i64 %bytes) {
entry:
  %free.at = getelementptr %Table, ptr %table, i32 0, i32 9
  %left.at = getelementptr %Table, ptr %table, i32 0, i32 10
  %left = load i64, ptr %left.at
  %needed = add i64 %bytes, 16
  %fits = icmp ule i64 %needed, %left
  br i1 %fits, label %done, label %allocate
allocate:
  %size = add i64 %needed, 32768
  %with_link = add i64 %size, 8
  %block = call ptr @malloc(i64 %with_link)
  %is_null = icmp eq ptr %block, null
  br i1 %is_null, label %refuse, label %link
link:
  %latest.at = getelementptr %Table, ptr %table, i32 0, i32 8
  %latest = load ptr, ptr %latest.at
  %start = getelementptr i8, ptr %block, i64 8
  store ptr %latest, ptr %block
  store ptr %block, ptr %latest.at
  store ptr %start, ptr %free.at
  store i64 %size, ptr %left.at
  br label %done
done:
  %free = load ptr, ptr %free.at
  ret ptr %free
refuse:
  %is_exhausted.at = getelementptr %Table, ptr %table, i32 0, i32 11
  store i64 1, ptr %is_exhausted.at
  ret ptr null
}

; Keep the first bytes of the free part.
define internal void @advance(ptr %table, i64 %bytes) {
  %free.at = getelementptr %Table, ptr %table, i32 0, i32 9
  %left.at = getelementptr %Table, ptr %table, i32 0, i32 10
  %free = load ptr, ptr %free.at
  %left = load i64, ptr %left.at
  %padded = add i64 %bytes, 7
  %aligned = and i64 %padded, -8
  %later = getelementptr i8, ptr %free, i64 %aligned
  %less = sub i64 %left, %aligned
  store ptr %later, ptr %free.at
  store i64 %less, ptr %left.at
  ret void
}

define internal ptr @allocate_words(ptr %table, i64 %count) noinline {
entry:
  %possible = call i64 @llvm.umin.i64(i64 %count, i64 u0x100000000000000)
  %bytes = shl i64 %possible, 3
  %words = call ptr @room(ptr %table, i64 %bytes)
  %is_null = icmp eq ptr %words, null
  br i1 %is_null, label %done, label %keep
keep:
  call void @advance(ptr %table, i64 %bytes)
  br label %done
done:
  ret ptr %words
}

define internal void @clear(ptr %table) {
entry:
  %latest.at = getelementptr %Table, ptr %table, i32 0, i32 8
  %latest = load ptr, ptr %latest.at
  %contents = getelementptr %Table, ptr %table, i32 0, i32 3
  call void @llvm.memset.p0.i64(ptr %contents, i8 0, i64 72, i1 false)
  br label %test
test:
  %block = phi ptr [ %latest, %entry ], [ %earlier, %release ]
  %is_null = icmp eq ptr %block, null
  br i1 %is_null, label %done, label %release
release:
  %earlier = load ptr, ptr %block
  call void @free(ptr %block)
  br label %test
done:
  ret void
}

; --- Handles ---

; It takes a word at a time. Strings of one length that differ only in their last never collide.
define internal i64 @hash(i64 %seed, ptr %text, i64 %length) alwaysinline {
entry:
  %start = add i64 %seed, %length
  br label %test
test:
  %state = phi i64 [ %start, %entry ], [ %folded, %absorb ]
  %from = phi ptr [ %text, %entry ], [ %next, %absorb ]
  %left = phi i64 [ %length, %entry ], [ %less, %absorb ]
  %word = load i64, ptr %from, align 1
  %is_last = icmp ule i64 %left, 8
  br i1 %is_last, label %finish, label %absorb
absorb:
  %mixed = xor i64 %state, %word
  %wide = zext i64 %mixed to i128
  %product = mul i128 %wide, u0x9E3779B97F4A7C15
  %upper = lshr i128 %product, 64
  %both = xor i128 %product, %upper
  %folded = trunc i128 %both to i64
  %next = getelementptr i8, ptr %from, i64 8
  %less = sub i64 %left, 8
  br label %test
finish: ; one shift cannot be by 64
  %half = shl i64 %left, 2
  %halfway = shl i64 -1, %half
  %beyond = shl i64 %halfway, %half
  %mask = xor i64 %beyond, -1
  %tail = and i64 %word, %mask
  %last = xor i64 %state, %tail
  %once = mul i64 %last, u0x9E3779B97F4A7C15
  %high = lshr i64 %once, 32
  %spread = xor i64 %once, %high
  %twice = mul i64 %spread, u0x9E3779B97F4A7C15
  ret i64 %twice
}

; Return the slot that points to a string's entry, or else the null one where that belongs.
define internal ptr @slot_of(ptr %table, ptr %text, i64 %length, i64 %hash) alwaysinline {
entry:
  %fields = load %Table, ptr %table
  %slots = extractvalue %Table %fields, 6
  %shift = extractvalue %Table %fields, 7
  %last = lshr i64 -1, %shift
  %home = lshr i64 %hash, %shift
  br label %probe
probe:
  %number = phi i64 [ %home, %entry ], [ %wrapped, %skip ]
  %slot = getelementptr ptr, ptr %slots, i64 %number
  %held = load ptr, ptr %slot
  %is_vacant = icmp eq ptr %held, null
  br i1 %is_vacant, label %done, label %compare
compare:
  %other = load %Entry, ptr %held
  %other_text = extractvalue %Entry %other, 0
  %other_length = extractvalue %Entry %other, 1
  %other_hash = extractvalue %Entry %other, 2
  %has_length = icmp eq i64 %length, %other_length
  %has_hash = icmp eq i64 %hash, %other_hash
  %is_alike = and i1 %has_length, %has_hash
  br i1 %is_alike, label %measure, label %skip
measure: ; the hash vouches for the last word
  %offset = phi i64 [ 0, %compare ], [ %further, %read ]
  %further = add i64 %offset, 8
  %is_last = icmp uge i64 %further, %length
  br i1 %is_last, label %done, label %read
read:
  %word.at = getelementptr i8, ptr %text, i64 %offset
  %other_word.at = getelementptr i8, ptr %other_text, i64 %offset
  %word = load i64, ptr %word.at, align 1
  %other_word = load i64, ptr %other_word.at, align 1
  %is_equal = icmp eq i64 %word, %other_word
  br i1 %is_equal, label %measure, label %skip
skip:
  %next = add i64 %number, 1
  %wrapped = and i64 %next, %last
  br label %probe
done:
  ret ptr %slot
}

; Make room for more entries, with two slots for each. Return whether there was memory.
define internal i1 @grow(ptr %table) noinline {
entry:
  %entries.at = getelementptr %Table, ptr %table, i32 0, i32 3
  %count.at = getelementptr %Table, ptr %table, i32 0, i32 4
  %capacity.at = getelementptr %Table, ptr %table, i32 0, i32 5
  %slots.at = getelementptr %Table, ptr %table, i32 0, i32 6
  %shift.at = getelementptr %Table, ptr %table, i32 0, i32 7
  %old = load ptr, ptr %entries.at
  %count = load i64, ptr %count.at
  %doubled = shl i64 %count, 1
  %capacity = call i64 @llvm.umax.i64(i64 %doubled, i64 64)
  %words = mul i64 %capacity, 6
  %entries = call ptr @allocate_words(ptr %table, i64 %words)
  %is_null = icmp eq ptr %entries, null
  br i1 %is_null, label %refuse, label %move
move:
  %slots = getelementptr %Entry, ptr %entries, i64 %capacity
  %slot_bytes = mul i64 %capacity, 16
  %entry_bytes = mul i64 %count, 32
  %shift = call i64 @llvm.ctlz.i64(i64 %capacity, i1 false)
  call void @llvm.memset.p0.i64(ptr %slots, i8 0, i64 %slot_bytes, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr %entries, ptr %old, i64 %entry_bytes, i1 false)
  store ptr %entries, ptr %entries.at
  store i64 %capacity, ptr %capacity.at
  store ptr %slots, ptr %slots.at
  store i64 %shift, ptr %shift.at
  br label %test
test:
  %number = phi i64 [ 0, %move ], [ %next, %place ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %place, label %done
place:
  %moved = getelementptr %Entry, ptr %entries, i64 %number
  %slot = call ptr @slot_like(ptr %table, ptr %moved)
  store ptr %moved, ptr %slot
  %next = add i64 %number, 1
  br label %test
done:
  ret i1 true
refuse:
  ret i1 false
}

; As `slot_of`, for the string of an entry, which may be another table's.
define internal ptr @slot_like(ptr %table, ptr %model) noinline {
  %fields = load %Entry, ptr %model
  %text = extractvalue %Entry %fields, 0
  %length = extractvalue %Entry %fields, 1
  %hash = extractvalue %Entry %fields, 2
  %slot = call ptr @slot_of(ptr %table, ptr %text, i64 %length, i64 %hash)
  ret ptr %slot
}

; Return the entry that a table's parent has for a string, or null.
define internal ptr @inherited_entry(ptr %table, ptr %text, i64 %length, i64 %hash) alwaysinline {
entry:
  %parent = load ptr, ptr %table
  %has_parent = icmp ne ptr %parent, null
  br i1 %has_parent, label %search, label %none
search:
  %slot = call ptr @slot_of(ptr %parent, ptr %text, i64 %length, i64 %hash)
  %found = load ptr, ptr %slot
  ret ptr %found
none:
  ret ptr null
}

; Return a string's handle. It is not copied, so it must last until the table is cleared.
define internal i64 @intern(ptr %table, ptr %text, i64 %length) noinline {
entry:
  %fields = load %Table, ptr %table
  %inherited = extractvalue %Table %fields, 1
  %seed = extractvalue %Table %fields, 2
  %count = extractvalue %Table %fields, 4
  %capacity = extractvalue %Table %fields, 5
  %hash = call i64 @hash(i64 %seed, ptr %text, i64 %length)
  %parents = call ptr @inherited_entry(ptr %table, ptr %text, i64 %length, i64 %hash)
  %is_inherited = icmp ne ptr %parents, null
  br i1 %is_inherited, label %found, label %measure
measure:
  %is_full = icmp eq i64 %count, %capacity
  br i1 %is_full, label %enlarge, label %search
enlarge:
  %has_grown = call i1 @grow(ptr %table)
  br i1 %has_grown, label %search, label %refuse
search:
  %slot = call ptr @slot_of(ptr %table, ptr %text, i64 %length, i64 %hash)
  %own = load ptr, ptr %slot
  %is_known = icmp ne ptr %own, null
  br i1 %is_known, label %found, label %add
add:
  %entries.at = getelementptr %Table, ptr %table, i32 0, i32 3
  %count.at = getelementptr %Table, ptr %table, i32 0, i32 4
  %entries = load ptr, ptr %entries.at
  %new = getelementptr %Entry, ptr %entries, i64 %count
  %new_handle = add i64 %inherited, %count
  %with_text = insertvalue %Entry poison, ptr %text, 0
  %with_length = insertvalue %Entry %with_text, i64 %length, 1
  %with_hash = insertvalue %Entry %with_length, i64 %hash, 2
  %complete = insertvalue %Entry %with_hash, i64 %new_handle, 3
  %more = add i64 %count, 1
  store %Entry %complete, ptr %new
  store ptr %new, ptr %slot
  store i64 %more, ptr %count.at
  ret i64 %new_handle
found:
  %known = phi ptr [ %parents, %entry ], [ %own, %search ]
  %handle.at = getelementptr %Entry, ptr %known, i32 0, i32 3
  %handle = load i64, ptr %handle.at
  ret i64 %handle
refuse:
  ret i64 0
}

; Return the handle of a string that was written to the free part.
define internal i64 @intern_written(ptr %table, ptr %text, ptr %end) {
  %length = call i64 @distance(ptr %text, ptr %end)
  call void @advance(ptr %table, i64 %length)
  %handle = call i64 @intern(ptr %table, ptr %text, i64 %length)
  ret i64 %handle
}

define internal ptr @entry_of(ptr %table, i64 %handle) {
  %fields = load %Table, ptr %table
  %parent = extractvalue %Table %fields, 0
  %inherited = extractvalue %Table %fields, 1
  %is_inherited = icmp ult i64 %handle, %inherited
  %own_number = sub i64 %handle, %inherited
  %number = select i1 %is_inherited, i64 %handle, i64 %own_number
  %owner = select i1 %is_inherited, ptr %parent, ptr %table
  %entries.at = getelementptr %Table, ptr %owner, i32 0, i32 3
  %entries = load ptr, ptr %entries.at
  %found = getelementptr %Entry, ptr %entries, i64 %number
  ret ptr %found
}

; Return the text and the length of the string whose handle is in an array.
define internal { ptr, i64 } @string_at(ptr %table, ptr %handles, i64 %number) {
  %handle.at = getelementptr i64, ptr %handles, i64 %number
  %handle = load i64, ptr %handle.at
  %found = call ptr @entry_of(ptr %table, i64 %handle)
  %string = load { ptr, i64 }, ptr %found
  ret { ptr, i64 } %string
}

define internal i1 @is_exhausted(ptr %table) {
  %flag.at = getelementptr %Table, ptr %table, i32 0, i32 11
  %flag = load i64, ptr %flag.at
  %is_set = icmp ne i64 %flag, 0
  ret i1 %is_set
}

; --- Characters ---

define internal i64 @distance(ptr %start, ptr %end) {
  %first = ptrtoint ptr %start to i64
  %last = ptrtoint ptr %end to i64
  %bytes = sub i64 %last, %first
  ret i64 %bytes
}

; Return a character's code, and where the next one starts.
define internal { i64, ptr } @read_character(ptr %at) alwaysinline {
entry:
  %byte = load i8, ptr %at
  %lead = zext i8 %byte to i64
  %second = getelementptr i8, ptr %at, i64 1
  %is_ascii = icmp ult i64 %lead, 128
  br i1 %is_ascii, label %done, label %measure
measure:
  %inverse = xor i8 %byte, -1
  %ones = call i8 @llvm.ctlz.i8(i8 %inverse, i1 false)
  %width = zext i8 %ones to i64
  %mask = lshr i64 127, %width
  %top = and i64 %lead, %mask
  %end = getelementptr i8, ptr %at, i64 %width
  br label %append
append:
  %so_far = phi i64 [ %top, %measure ], [ %longer, %append ]
  %from = phi ptr [ %second, %measure ], [ %next, %append ]
  %following = load i8, ptr %from
  %low = and i8 %following, 63
  %bits = zext i8 %low to i64
  %shifted = shl i64 %so_far, 6
  %longer = or i64 %shifted, %bits
  %next = getelementptr i8, ptr %from, i64 1
  %more = icmp ult ptr %next, %end
  br i1 %more, label %append, label %done
done:
  %code = phi i64 [ %lead, %entry ], [ %longer, %append ]
  %after = phi ptr [ %second, %entry ], [ %end, %append ]
  %with_code = insertvalue { i64, ptr } poison, i64 %code, 0
  %both = insertvalue { i64, ptr } %with_code, ptr %after, 1
  ret { i64, ptr } %both
}

; Write a character, and return where the next one goes.
define internal ptr @write_character(ptr %to, i32 %code) alwaysinline {
entry:
  %is_ascii = icmp ult i32 %code, 128
  br i1 %is_ascii, label %lead, label %measure
measure:
  %needs_three = icmp uge i32 %code, u0x800
  %needs_four = icmp uge i32 %code, u0x10000
  %some = select i1 %needs_three, i32 2, i32 1
  %tails = select i1 %needs_four, i32 3, i32 %some
  %marks = lshr i32 u0xFF80, %tails
  br label %tail
tail:
  %position = phi i32 [ %tails, %measure ], [ %earlier, %tail ]
  %bits = phi i32 [ %code, %measure ], [ %rest, %tail ]
  %low = and i32 %bits, 63
  %marked = or i32 %low, 128
  %tail_byte = trunc i32 %marked to i8
  %tail.at = getelementptr i8, ptr %to, i32 %position
  store i8 %tail_byte, ptr %tail.at
  %rest = lshr i32 %bits, 6
  %top = or i32 %rest, %marks
  %earlier = sub i32 %position, 1
  %more = icmp ne i32 %earlier, 0
  br i1 %more, label %tail, label %lead
lead:
  %first = phi i32 [ %code, %entry ], [ %top, %tail ]
  %others = phi i32 [ 0, %entry ], [ %tails, %tail ]
  %byte = trunc i32 %first to i8
  store i8 %byte, ptr %to
  %width = add i32 %others, 1
  %next = getelementptr i8, ptr %to, i32 %width
  ret ptr %next
}

; --- Shapes ---

define internal i64 @element_count(ptr %shape, i64 %rank) {
entry:
  br label %test
test:
  %axis = phi i64 [ 0, %entry ], [ %next, %multiply ]
  %count = phi i64 [ 1, %entry ], [ %product, %multiply ]
  %more = icmp ult i64 %axis, %rank
  br i1 %more, label %multiply, label %done
multiply:
  %size.at = getelementptr i64, ptr %shape, i64 %axis
  %size = load i64, ptr %size.at
  %product = mul i64 %count, %size
  %next = add i64 %axis, 1
  br label %test
done:
  ret i64 %count
}
