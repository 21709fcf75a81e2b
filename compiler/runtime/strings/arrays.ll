; Builtin functions of Python that turn arrays of strings into arrays of handles, and back.
;
; The first argument of each is the address of a table.

; What follows the header of a NumPy array: data, rank, shape, strides, base, dtype, flags.
%Array = type { ptr, i32, ptr, ptr, ptr, ptr, i32 }
; And that of a dtype: scalar type, kind, letter, byte order, -, number, flags, item size.
%Dtype = type { ptr, i8, i8, i8, i8, i32, i64, i64 }
; Set from Python: the size of an object's header, the type of arrays, and the dtype of handles.
%Facts = type { i64, ptr, ptr }
@onnxc_facts = global %Facts zeroinitializer

%Method = type { ptr, ptr, i32, ptr } ; name, function, METH_FASTCALL, docstring
@name = internal constant [8 x i8] c"strings\00"
@onnxc_encode = constant %Method { ptr @name, ptr @encode, i32 128, ptr null }
@onnxc_decode = constant %Method { ptr @name, ptr @decode, i32 128, ptr null }
@onnxc_clear = constant %Method { ptr @name, ptr @forget, i32 128, ptr null }

@utf8 = internal constant [6 x i8] c"utf-8\00"
@lenient = internal constant [14 x i8] c"surrogatepass\00"

declare ptr @PyArray_NewFromDescr(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr)
declare ptr @PyBool_FromLong(i64)
declare ptr @PyBytes_AsString(ptr)
declare i64 @PyBytes_Size(ptr)
declare void @PyErr_Clear()
declare ptr @PyList_New(i64)
declare i32 @PyList_SetItem(ptr, i64, ptr)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyUnicode_AsEncodedString(ptr, ptr, ptr)
declare ptr @PyUnicode_AsUTF8AndSize(ptr, ptr)
declare ptr @PyUnicode_DecodeUTF8(ptr, i64, ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)

; encode(table, is_text, *values) lists the values, with handles for each whose byte in `is_text` is
; set. It returns False if one of those needs converting first, or if memory runs out.
define internal ptr @encode(ptr %self, ptr %arguments, i64 %given) {
entry:
  %table = call ptr @table_in(ptr %arguments)
  %bytes = call ptr @argument(ptr %arguments, i64 1)
  %flags = call ptr @PyBytes_AsString(ptr %bytes)
  %values = getelementptr ptr, ptr %arguments, i64 2
  %count = sub i64 %given, 2
  %list = call ptr @PyList_New(i64 %count)
  %has_list = icmp ne ptr %list, null
  br i1 %has_list, label %test, label %done
test:
  %number = phi i64 [ 0, %entry ], [ %next, %append ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %choose, label %done
choose:
  %value = call ptr @argument(ptr %values, i64 %number)
  %flag.at = getelementptr i8, ptr %flags, i64 %number
  %flag = load i8, ptr %flag.at
  %is_text = icmp ne i8 %flag, 0
  br i1 %is_text, label %convert, label %pass
pass:
  call void @Py_IncRef(ptr %value)
  br label %append
convert:
  %handles = call ptr @handles_of(ptr %table, ptr %value)
  %has_handles = icmp ne ptr %handles, null
  br i1 %has_handles, label %append, label %refuse
append:
  %item = phi ptr [ %value, %pass ], [ %handles, %convert ]
  call i32 @PyList_SetItem(ptr %list, i64 %number, ptr %item)
  %next = add i64 %number, 1
  br label %test
done:
  ret ptr %list
refuse:
  call void @Py_DecRef(ptr %list)
  %no = call ptr @PyBool_FromLong(i64 0)
  ret ptr %no
}

; decode(table, handles, strings) fills one row-major array from another of its shape.
define internal ptr @decode(ptr %self, ptr %arguments, i64 %given) {
entry:
  %table = call ptr @table_in(ptr %arguments)
  %source = call ptr @argument(ptr %arguments, i64 1)
  %target = call ptr @argument(ptr %arguments, i64 2)
  %source_fields = call ptr @past_header(ptr %source)
  %target_fields = call ptr @past_header(ptr %target)
  %handles = load ptr, ptr %source_fields
  %objects = load ptr, ptr %target_fields
  %count = call i64 @size_of(ptr %source_fields)
  br label %test
test:
  %number = phi i64 [ 0, %entry ], [ %next, %replace ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %make, label %done
make:
  %string = call { ptr, i64 } @string_at(ptr %table, ptr %handles, i64 %number)
  %text = extractvalue { ptr, i64 } %string, 0
  %length = extractvalue { ptr, i64 } %string, 1
  %object = call ptr @PyUnicode_DecodeUTF8(ptr %text, i64 %length, ptr @lenient)
  %has_object = icmp ne ptr %object, null
  br i1 %has_object, label %replace, label %raise
replace:
  %object.at = getelementptr ptr, ptr %objects, i64 %number
  %old = load ptr, ptr %object.at
  store ptr %object, ptr %object.at
  call void @Py_DecRef(ptr %old)
  %next = add i64 %number, 1
  br label %test
done:
  call void @Py_IncRef(ptr %target)
  ret ptr %target
raise:
  ret ptr null
}

; clear(table)
define internal ptr @forget(ptr %self, ptr %arguments, i64 %given) {
  %table = call ptr @table_in(ptr %arguments)
  call void @clear(ptr %table)
  %yes = call ptr @PyBool_FromLong(i64 1)
  ret ptr %yes
}

; Return a new array of handles, or null. The strings are objects or of fixed width, in any strides
; if only one axis is long, as for a column of a table. Otherwise they must be row-major.
define internal ptr @handles_of(ptr %table, ptr %object) noinline {
entry:
  %facts = load %Facts, ptr @onnxc_facts
  %array_type = extractvalue %Facts %facts, 1
  %handle_dtype = extractvalue %Facts %facts, 2
  %fields.at = call ptr @past_header(ptr %object)
  %type.at = getelementptr ptr, ptr %fields.at, i64 -1
  %type = load ptr, ptr %type.at
  %is_array = icmp eq ptr %type, %array_type
  br i1 %is_array, label %inspect, label %refuse
inspect:
  %fields = load %Array, ptr %fields.at
  %data = extractvalue %Array %fields, 0
  %rank = extractvalue %Array %fields, 1
  %shape = extractvalue %Array %fields, 2
  %strides = extractvalue %Array %fields, 3
  %dtype = extractvalue %Array %fields, 5
  %flags = extractvalue %Array %fields, 6
  %dtype_fields.at = call ptr @past_header(ptr %dtype)
  %dtype_fields = load %Dtype, ptr %dtype_fields.at
  %byte_order = extractvalue %Dtype %dtype_fields, 3
  %type_number = extractvalue %Dtype %dtype_fields, 5
  %item_size = extractvalue %Dtype %dtype_fields, 7
  %count = call i64 @size_of(ptr %fields.at)
  %has_objects = icmp eq i32 %type_number, 17
  %has_codes = icmp eq i32 %type_number, 19
  %has_strings = or i1 %has_objects, %has_codes
  %is_little_endian = icmp ne i8 %byte_order, 62 ; ">"
  %is_readable = and i1 %has_strings, %is_little_endian
  %row_major = and i32 %flags, 1
  %is_row_major = icmp ne i32 %row_major, 0
  br i1 %is_readable, label %orient, label %refuse
orient:
  br i1 %is_row_major, label %allocate, label %try_column
try_column:
  %height = load i64, ptr %shape
  %down = load i64, ptr %strides
  %is_column = icmp eq i64 %height, %count
  br i1 %is_column, label %allocate, label %refuse
allocate:
  %stride = phi i64 [ %item_size, %orient ], [ %down, %try_column ]
  call void @Py_IncRef(ptr %handle_dtype)
  %result = call ptr @PyArray_NewFromDescr(ptr %array_type, ptr %handle_dtype, i32 %rank, ptr %shape,
                                           ptr null, ptr null, i32 0, ptr null)
  %has_result = icmp ne ptr %result, null
  br i1 %has_result, label %start, label %exhausted
start:
  %handles.at = call ptr @past_header(ptr %result)
  %handles = load ptr, ptr %handles.at
  br label %test
test:
  %number = phi i64 [ 0, %start ], [ %next, %keep ]
  %item = phi ptr [ %data, %start ], [ %next_item, %keep ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %choose, label %finish
choose:
  br i1 %has_objects, label %from_object, label %from_codes
from_object:
  %objects_handle = call i64 @intern_object(ptr %table, ptr %item)
  br label %keep
from_codes:
  %codes_handle = call i64 @intern_codes(ptr %table, ptr %item, i64 %item_size)
  br label %keep
keep:
  %handle = phi i64 [ %objects_handle, %from_object ], [ %codes_handle, %from_codes ]
  %handle.at = getelementptr i64, ptr %handles, i64 %number
  store i64 %handle, ptr %handle.at
  %next = add i64 %number, 1
  %next_item = getelementptr i8, ptr %item, i64 %stride
  %is_string = icmp sge i64 %handle, 0
  br i1 %is_string, label %test, label %abandon
finish:
  %is_spoilt = call i1 @is_exhausted(ptr %table)
  br i1 %is_spoilt, label %abandon, label %done
done:
  ret ptr %result
abandon:
  call void @Py_DecRef(ptr %result)
  br label %refuse
exhausted:
  call void @PyErr_Clear()
  %is_exhausted.at = getelementptr %Table, ptr %table, i32 0, i32 11
  store i64 1, ptr %is_exhausted.at
  br label %refuse
refuse:
  ret ptr null
}

; Return the handle of the object at an address, or -1 if it is no string.
define internal i64 @intern_object(ptr %table, ptr %item) {
entry:
  %length.at = alloca i64
  %object = load ptr, ptr %item, align 1
  %is_null = icmp eq ptr %object, null
  br i1 %is_null, label %refuse, label %read
read:
  %text = call ptr @PyUnicode_AsUTF8AndSize(ptr %object, ptr %length.at)
  %has_text = icmp ne ptr %text, null
  br i1 %has_text, label %copy, label %allow_surrogates
copy:
  %length = load i64, ptr %length.at
  %handle = call i64 @intern_copy(ptr %table, ptr %text, i64 %length)
  ret i64 %handle
allow_surrogates:
  call void @PyErr_Clear()
  %bytes = call ptr @PyUnicode_AsEncodedString(ptr %object, ptr @utf8, ptr @lenient)
  %has_bytes = icmp ne ptr %bytes, null
  br i1 %has_bytes, label %copy_bytes, label %give_up
copy_bytes:
  %contents = call ptr @PyBytes_AsString(ptr %bytes)
  %size = call i64 @PyBytes_Size(ptr %bytes)
  %bytes_handle = call i64 @intern_copy(ptr %table, ptr %contents, i64 %size)
  call void @Py_DecRef(ptr %bytes)
  ret i64 %bytes_handle
give_up:
  call void @PyErr_Clear()
  br label %refuse
refuse:
  ret i64 -1
}

; Return the handle of a text of Python's, which another thread may drop while the model runs.
;
; A category that the model knows needs no copy. The text ends with a zero, so if it is aligned, each
; word that the hash reads has some of it, and lies in one of its pages.
define internal i64 @intern_copy(ptr %table, ptr %text, i64 %length) alwaysinline {
entry:
  %address = ptrtoint ptr %text to i64
  %misalignment = and i64 %address, 7
  %is_aligned = icmp eq i64 %misalignment, 0
  %is_short = icmp ule i64 %length, 64
  %is_promising = and i1 %is_aligned, %is_short
  br i1 %is_promising, label %search, label %allocate
search:
  %seed.at = getelementptr %Table, ptr %table, i32 0, i32 2
  %seed = load i64, ptr %seed.at
  %hash = call i64 @hash(i64 %seed, ptr %text, i64 %length)
  %known = call ptr @inherited_entry(ptr %table, ptr %text, i64 %length, i64 %hash)
  %is_known = icmp ne ptr %known, null
  br i1 %is_known, label %found, label %allocate
found:
  %known_handle.at = getelementptr %Entry, ptr %known, i32 0, i32 3
  %known_handle = load i64, ptr %known_handle.at
  ret i64 %known_handle
allocate:
  %copy = call ptr @room(ptr %table, i64 %length)
  %is_null = icmp eq ptr %copy, null
  br i1 %is_null, label %refuse, label %write
write:
  call void @llvm.memcpy.p0.p0.i64(ptr %copy, ptr %text, i64 %length, i1 false)
  %end = getelementptr i8, ptr %copy, i64 %length
  %handle = call i64 @intern_written(ptr %table, ptr %copy, ptr %end)
  ret i64 %handle
refuse:
  ret i64 -1
}

; Return the handle of UTF-32 that is padded with zeros, or -1 if a code is no character's.
define internal i64 @intern_codes(ptr %table, ptr %codes, i64 %bytes) {
entry:
  %text = call ptr @room(ptr %table, i64 %bytes)
  %limit = getelementptr i8, ptr %codes, i64 %bytes
  %is_null = icmp eq ptr %text, null
  br i1 %is_null, label %refuse, label %trim
trim:
  %end = phi ptr [ %limit, %entry ], [ %last.at, %look_back ]
  %has_codes = icmp ugt ptr %end, %codes
  br i1 %has_codes, label %look_back, label %test
look_back:
  %last.at = getelementptr i32, ptr %end, i64 -1
  %last = load i32, ptr %last.at, align 1
  %is_padding = icmp eq i32 %last, 0
  br i1 %is_padding, label %trim, label %test
test:
  %from = phi ptr [ %codes, %trim ], [ %codes, %look_back ], [ %next, %write ]
  %to = phi ptr [ %text, %trim ], [ %text, %look_back ], [ %further, %write ]
  %more = icmp ult ptr %from, %end
  br i1 %more, label %read, label %done
read:
  %code = load i32, ptr %from, align 1
  %is_character = icmp ule i32 %code, u0x10FFFF
  br i1 %is_character, label %write, label %refuse
write:
  %further = call ptr @write_character(ptr %to, i32 %code)
  %next = getelementptr i32, ptr %from, i64 1
  br label %test
done:
  %handle = call i64 @intern_written(ptr %table, ptr %text, ptr %to)
  ret i64 %handle
refuse:
  ret i64 -1
}

define internal ptr @argument(ptr %arguments, i64 %number) {
  %object.at = getelementptr ptr, ptr %arguments, i64 %number
  %object = load ptr, ptr %object.at
  ret ptr %object
}

define internal ptr @table_in(ptr %arguments) {
  %address = load ptr, ptr %arguments
  %table = call ptr @PyLong_AsVoidPtr(ptr %address)
  ret ptr %table
}

define internal ptr @past_header(ptr %object) {
  %header = load i64, ptr @onnxc_facts
  %fields = getelementptr i8, ptr %object, i64 %header
  ret ptr %fields
}

define internal i64 @size_of(ptr %array) {
  %fields = load %Array, ptr %array
  %short_rank = extractvalue %Array %fields, 1
  %shape = extractvalue %Array %fields, 2
  %rank = zext i32 %short_rank to i64
  %count = call i64 @element_count(ptr %shape, i64 %rank)
  ret i64 %count
}
