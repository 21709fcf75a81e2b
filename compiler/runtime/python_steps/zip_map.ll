; ZipMap, as a builtin function of Python. Its dictionaries are most of a small classifier's time.

; The start of a `Py_buffer`: data, object, bytes, item size, read-only, rank, format, shape.
%Buffer = type { ptr, ptr, i64, i64, i32, i32, ptr, ptr, [3 x ptr] }

%Method = type { ptr, ptr, i32, ptr } ; name, function, METH_FASTCALL, docstring
@name = internal constant [8 x i8] c"zip_map\00"
@onnxc_zip_map = constant %Method { ptr @name, ptr @zip_map, i32 128, ptr null }

declare void @PyBuffer_Release(ptr)
declare ptr @PyDict_Copy(ptr)
declare i32 @PyDict_SetItem(ptr, ptr, ptr)
declare ptr @PyFloat_FromDouble(double)
declare ptr @PyList_New(i64)
declare i32 @PyList_SetItem(ptr, i64, ptr)
declare i32 @PyObject_GetBuffer(ptr, ptr, i32)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i64 @PyTuple_Size(ptr)
declare void @Py_DecRef(ptr)

; zip_map(template, labels, scores) copies a dictionary for each row of a float32 matrix, and gives
; each label in a tuple the value of its column.
define internal ptr @zip_map(ptr %self, ptr %arguments, i64 %given) {
entry:
  %buffer = alloca %Buffer
  %labels.at = getelementptr ptr, ptr %arguments, i64 1
  %matrix.at = getelementptr ptr, ptr %arguments, i64 2
  %template = load ptr, ptr %arguments
  %labels = load ptr, ptr %labels.at
  %matrix = load ptr, ptr %matrix.at
  %width = call i64 @PyTuple_Size(ptr %labels)
  %error = call i32 @PyObject_GetBuffer(ptr %matrix, ptr %buffer, i32 8) ; row-major, with a shape
  %has_buffer = icmp eq i32 %error, 0
  br i1 %has_buffer, label %start, label %raise
start:
  %shape.at = getelementptr %Buffer, ptr %buffer, i32 0, i32 7
  %shape = load ptr, ptr %shape.at
  %count = load i64, ptr %shape
  %scores = load ptr, ptr %buffer
  %list = call ptr @PyList_New(i64 %count)
  %has_list = icmp ne ptr %list, null
  br i1 %has_list, label %test_row, label %done
test_row:
  %number = phi i64 [ 0, %start ], [ %next, %test_column ]
  %row = phi ptr [ %scores, %start ], [ %score.at, %test_column ]
  %more_rows = icmp ult i64 %number, %count
  br i1 %more_rows, label %copy, label %done
copy:
  %dictionary = call ptr @PyDict_Copy(ptr %template)
  %next = add i64 %number, 1
  %has_dictionary = icmp ne ptr %dictionary, null
  br i1 %has_dictionary, label %append, label %abandon
append:
  call i32 @PyList_SetItem(ptr %list, i64 %number, ptr %dictionary)
  br label %test_column
test_column:
  %column = phi i64 [ 0, %append ], [ %next_column, %set ]
  %score.at = getelementptr float, ptr %row, i64 %column
  %more_columns = icmp ult i64 %column, %width
  br i1 %more_columns, label %box, label %test_row
box:
  %score = load float, ptr %score.at
  %wide = fpext float %score to double
  %value = call ptr @PyFloat_FromDouble(double %wide)
  %has_value = icmp ne ptr %value, null
  br i1 %has_value, label %set, label %abandon
set:
  %label = call ptr @PyTuple_GetItem(ptr %labels, i64 %column)
  %refusal = call i32 @PyDict_SetItem(ptr %dictionary, ptr %label, ptr %value)
  call void @Py_DecRef(ptr %value)
  %next_column = add i64 %column, 1
  %is_set = icmp eq i32 %refusal, 0
  br i1 %is_set, label %test_column, label %abandon
abandon:
  call void @Py_DecRef(ptr %list)
  br label %done
done:
  %result = phi ptr [ null, %start ], [ %list, %test_row ], [ null, %abandon ]
  call void @PyBuffer_Release(ptr %buffer)
  ret ptr %result
raise:
  ret ptr null
}
