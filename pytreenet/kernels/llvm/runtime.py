"""The code that all kernels share: it answers XLA's call and hands the tasks to XLA's threads.

A call makes a `Job`, asks the thread pool for helpers, and then works through the tasks itself.
Threads take *tickets* in order from one counter, and a ticket is good for one task of its phase. So
a thread only ever waits for tasks that another thread is already running, and a busy pool can slow
a call but never block it. A helper may start after the call has returned, so the last thread to
leave frees the job.

A phase's tasks are cut into one *share* for each thread, and a thread turns to the others' shares
only once its own is done. So it tends to get the same part of an array in one kernel after another,
and finds that part in its own cache.
"""

import ctypes
from ctypes import Structure, c_int64, c_void_p

from pytreenet.kernels.llvm import frame


class Job(Structure):
    """One call of a kernel. After these fields come the arrays' addresses, and the `claims`."""

    _fields_ = (
        ("taken", c_int64),
        ("finished", c_int64),
        ("holders", c_int64),
        ("helpers", c_int64),
        ("failed", c_int64),
        ("tasks", c_int64),
        ("threads", c_int64),
        ("phases", c_void_p),
        ("claims", c_void_p),
    )


def _field(name: str, base: str, structure: type[Structure], path: str) -> str:
    """An instruction that puts the address of a field, such as `results.count`, in `%name`."""
    offset = 0
    for part in path.split("."):
        offset += getattr(structure, part).offset
        structure = {field[0]: field[1] for field in structure._fields_}[part]  # type: ignore[assignment]
    return f"%{name} = getelementptr i8, ptr %{base}, i64 {offset}"


def _get(name: str, kind: str, base: str, structure: type[Structure], path: str) -> str:
    return f"{_field(f'{name}.at', base, structure, path)}\n%{name} = load {kind}, ptr %{name}.at"


def _set(base: str, structure: type[Structure], **fields: str) -> str:
    return "\n".join(
        f"{_field(f'{base}.{name}', base, structure, name)}\nstore {value}, ptr %{base}.{name}"
        for name, value in fields.items()
    )


def _request(name: str, structure: type[Structure], function: str, /, **fields: str) -> str:
    """Fill in a structure, and put in `%name.callee` the function of XLA's that takes it."""
    size = ctypes.sizeof(structure)
    return f"""
        %{name} = alloca [{size} x i8], align 8
        {_set(name, structure, struct_size=f"i64 {size}", extension_start="ptr null", **fields)}
        {_get(f"{name}.api", "ptr", "frame", frame.CallFrame, "api")}
        {_get(f"{name}.callee", "ptr", f"{name}.api", frame.Api, function)}
    """


# Before every access, checked mode asks whether a range of bytes lies within its buffer.
_IS_INSIDE = """
define i1 @pytreenet_is_inside(ptr %place, i64 %length, ptr %start, i64 %size) {
    %from = ptrtoint ptr %place to i64
    %origin = ptrtoint ptr %start to i64
    %offset = sub i64 %from, %origin
    %room = sub i64 %size, %offset
    %starts_inside = icmp ule i64 %offset, %size
    %ends_inside = icmp ule i64 %length, %room
    %is_inside = and i1 %starts_inside, %ends_inside
    %is_empty = icmp eq i64 %length, 0
    %is_fine = or i1 %is_inside, %is_empty
    ret i1 %is_fine
}
"""

_WAIT = f"""
define internal void @wait_for(ptr %job, i64 %tasks) {{
    {_field("finished.at", "job", Job, "finished")}
    br label %look
look:
    %finished = load atomic i64, ptr %finished.at acquire, align 8
    %enough = icmp sge i64 %finished, %tasks
    br i1 %enough, label %done, label %rest
rest:
    call i32 @sched_yield()
    br label %look
done:
    ret void
}}
"""

# This gives the number of a task within its phase. `claims` counts how often each share has been
# asked for one. The caller holds a ticket for the phase, so one of the shares has a task left.
_CLAIM = """
define internal i64 @claim(ptr %claims, i64 %tasks, i64 %shares, i64 %own) {
start:
    br label %try
try:
    %share = phi i64 [%own, %start], [%wrapped, %move_on]
    %next_share = add i64 %share, 1
    %scaled_first = mul i64 %share, %tasks
    %scaled_end = mul i64 %next_share, %tasks
    %first = udiv i64 %scaled_first, %shares
    %end = udiv i64 %scaled_end, %shares
    %count.at = getelementptr i64, ptr %claims, i64 %share
    %earlier = atomicrmw add ptr %count.at, i64 1 monotonic
    %task = add i64 %first, %earlier
    %is_left = icmp slt i64 %task, %end
    br i1 %is_left, label %done, label %move_on
move_on:
    %wrapped = urem i64 %next_share, %shares
    br label %try
done:
    ret i64 %task
}
"""

# A phase is {its first task, the task after its last, its function}. The function takes the
# addresses, the task's number within the phase and the thread's, and says whether all went well.
_WORK = f"""
define internal void @work(ptr %job, i64 %thread) {{
start:
    {_field("taken.at", "job", Job, "taken")}
    {_field("finished.at", "job", Job, "finished")}
    {_field("failed.at", "job", Job, "failed")}
    {_get("tasks", "i64", "job", Job, "tasks")}
    {_get("phases", "ptr", "job", Job, "phases")}
    {_get("threads", "i64", "job", Job, "threads")}
    {_get("all_claims", "ptr", "job", Job, "claims")}
    %addresses = getelementptr i8, ptr %job, i64 {ctypes.sizeof(Job)}
    br label %take
take:
    %ticket = atomicrmw add ptr %taken.at, i64 1 monotonic
    %exists = icmp slt i64 %ticket, %tasks
    br i1 %exists, label %find, label %done
find:
    %phase = phi ptr [%phases, %take], [%next_phase, %find]
    %claims = phi ptr [%all_claims, %take], [%next_claims, %find]
    %next_claims = getelementptr i64, ptr %claims, i64 %threads
    %next_phase = getelementptr {{i64, i64, ptr}}, ptr %phase, i64 1
    %entry = load {{i64, i64, ptr}}, ptr %phase
    %end = extractvalue {{i64, i64, ptr}} %entry, 1
    %found = icmp slt i64 %ticket, %end
    br i1 %found, label %run, label %find
run:
    %first = extractvalue {{i64, i64, ptr}} %entry, 0
    %function = extractvalue {{i64, i64, ptr}} %entry, 2
    call void @wait_for(ptr %job, i64 %first)
    %in_phase = sub i64 %end, %first
    %number = call i64 @claim(ptr %claims, i64 %in_phase, i64 %threads, i64 %thread)
    %went_well = call i1 %function(ptr %addresses, i64 %number, i64 %thread)
    br i1 %went_well, label %finish, label %fail
fail:
    store atomic i64 1, ptr %failed.at monotonic, align 8
    br label %finish
finish:
    atomicrmw add ptr %finished.at, i64 1 release
    br label %take
done:
    ret void
}}
"""

# XLA flushes denormal numbers to zero. A task must do so on whichever thread it runs.
_WORK_WITHOUT_DENORMALS = """
define internal void @work_without_denormals(ptr %job, i64 %thread) {
    %before = alloca i32
    %during = alloca i32
    call void @llvm.x86.sse.stmxcsr(ptr %before)
    store i32 u0x9FC0, ptr %during
    call void @llvm.x86.sse.ldmxcsr(ptr %during)
    call void @work(ptr %job, i64 %thread)
    call void @llvm.x86.sse.ldmxcsr(ptr %before)
    ret void
}
"""

_LEAVE = f"""
define internal void @leave(ptr %job) {{
    {_field("holders.at", "job", Job, "holders")}
    %holders = atomicrmw sub ptr %holders.at, i64 1 acq_rel
    %is_last = icmp eq i64 %holders, 1
    br i1 %is_last, label %release, label %done
release:
    call void @free(ptr %job)
    ret void
done:
    ret void
}}
"""

_HELP = f"""
define internal void @help(ptr %job) {{
    {_field("helpers.at", "job", Job, "helpers")}
    %earlier = atomicrmw add ptr %helpers.at, i64 1 monotonic
    %thread = add i64 %earlier, 1
    call void @work_without_denormals(ptr %job, i64 %thread)
    call void @leave(ptr %job)
    ret void
}}
"""

_HELPER = {"context": "ptr %context", "function": "ptr @help", "data": "ptr %job"}

# Without a thread pool, XLA refuses, and the calling thread does all the work.
_ASK_FOR_HELP = f"""
define internal void @ask_for_help(ptr %frame, ptr %job) {{
    {_get("context", "ptr", "frame", frame.CallFrame, "context")}
    {_request("ask", frame.Schedule, "schedule", **_HELPER)}
    %error = call ptr %ask.callee(ptr %ask)
    %granted = icmp eq ptr %error, null
    br i1 %granted, label %done, label %refused
refused:
    {_request("forget", frame.DestroyError, "destroy_error", error="ptr %error")}
    call void %forget.callee(ptr %forget)
    call void @leave(ptr %job)
    ret void
done:
    ret void
}}
"""

_COPY_ADDRESSES = f"""
define internal void @copy_addresses(ptr %list, ptr %target) {{
start:
    {_get("count", "i64", "list", frame.Arrays, "count")}
    {_get("arrays", "ptr", "list", frame.Arrays, "arrays")}
    br label %test
test:
    %i = phi i64 [0, %start], [%next, %copy]
    %more = icmp slt i64 %i, %count
    br i1 %more, label %copy, label %done
copy:
    %array.at = getelementptr ptr, ptr %arrays, i64 %i
    %array = load ptr, ptr %array.at
    {_get("data", "ptr", "array", frame.Array, "data")}
    %slot = getelementptr ptr, ptr %target, i64 %i
    store ptr %data, ptr %slot
    %next = add i64 %i, 1
    br label %test
done:
    ret void
}}
"""

_HUGE_PAGE = 2**21
_MADV_HUGEPAGE = 14
_LARGE_RESULT = 2**18  # A result of this many bytes is worth a system call.

# XLA takes fresh memory from the system for each call of a large program, and touching that one
# small page at a time can take a fifth of a training step. So a kernel asks for huge pages under
# its large results, as NumPy does under its arrays. It is a hint, which the system may ignore.
_ASK_FOR_HUGE_PAGES = f"""
define internal void @ask_for_huge_pages(ptr %addresses, ptr %sizes, i64 %count) {{
start:
    br label %look
look:
    %i = phi i64 [0, %start], [%next, %go_on]
    %size.at = getelementptr i64, ptr %sizes, i64 %i
    %size = load i64, ptr %size.at
    %is_large = icmp sge i64 %size, {_LARGE_RESULT}
    br i1 %is_large, label %ask, label %go_on
ask:
    %address.at = getelementptr i64, ptr %addresses, i64 %i
    %address = load i64, ptr %address.at
    %first_page = and i64 %address, {-_HUGE_PAGE}
    %end = add i64 %address, %size
    %beyond = add i64 %end, {_HUGE_PAGE - 1}
    %after_last_page = and i64 %beyond, {-_HUGE_PAGE}
    %length = sub i64 %after_last_page, %first_page
    call i32 @madvise(i64 %first_page, i64 %length, i32 {_MADV_HUGEPAGE})
    br label %go_on
go_on:
    %next = add i64 %i, 1
    %more = icmp slt i64 %next, %count
    br i1 %more, label %look, label %done
done:
    ret void
}}
"""

# A kernel passes these parameters to the runtime. `sizes` has the bytes of each result.
_KERNEL = "ptr %phases, i64 %phase_count, i64 %tasks, i64 %threads, ptr %sizes, ptr %message"

_REPORT = {"message": "ptr %message", "code": f"i32 {frame.INTERNAL_ERROR}"}

_ERROR = f"""
define internal ptr @error(ptr %frame, ptr %message) {{
    {_request("report", frame.CreateError, "create_error", **_REPORT)}
    %error = call ptr %report.callee(ptr %report)
    ret ptr %error
}}
"""

_EXECUTE = f"""
define internal ptr @execute(ptr %frame, {_KERNEL}) {{
start:
    {_field("arguments", "frame", frame.CallFrame, "arguments")}
    {_field("results", "frame", frame.CallFrame, "results")}
    {_get("inputs", "i64", "arguments", frame.Arrays, "count")}
    {_get("outputs", "i64", "results", frame.Arrays, "count")}
    %arrays = add i64 %inputs, %outputs
    %shares = mul i64 %phase_count, %threads
    %extra_words = add i64 %arrays, %shares
    %words = add i64 %extra_words, {ctypes.sizeof(Job) // 8}
    %job = call ptr @calloc(i64 %words, i64 8)
    %is_missing = icmp eq ptr %job, null
    br i1 %is_missing, label %no_memory, label %prepare
no_memory:
    %shortage = call ptr @error(ptr %frame, ptr @out_of_memory)
    ret ptr %shortage
prepare:
    {_set("job", Job, holders="i64 %threads", tasks="i64 %tasks", phases="ptr %phases")}
    %input_addresses = getelementptr i8, ptr %job, i64 {ctypes.sizeof(Job)}
    %output_addresses = getelementptr ptr, ptr %input_addresses, i64 %inputs
    %claims = getelementptr ptr, ptr %output_addresses, i64 %outputs
    {_set("job", Job, threads="i64 %threads", claims="ptr %claims")}
    call void @copy_addresses(ptr %arguments, ptr %input_addresses)
    call void @copy_addresses(ptr %results, ptr %output_addresses)
    call void @ask_for_huge_pages(ptr %output_addresses, ptr %sizes, i64 %outputs)
    br label %count
count:
    %working = phi i64 [1, %prepare], [%one_more, %recruit]
    %too_few = icmp slt i64 %working, %threads
    br i1 %too_few, label %recruit, label %run
recruit:
    call void @ask_for_help(ptr %frame, ptr %job)
    %one_more = add i64 %working, 1
    br label %count
run:
    call void @work_without_denormals(ptr %job, i64 0)
    call void @wait_for(ptr %job, i64 %tasks)
    {_get("failed", "i64", "job", Job, "failed")}
    call void @leave(ptr %job)
    %went_well = icmp eq i64 %failed, 0
    br i1 %went_well, label %done, label %fail
fail:
    %error = call ptr @error(ptr %frame, ptr %message)
    ret ptr %error
done:
    ret ptr null
}}
"""

_HANDLE = f"""
define ptr @pytreenet_handle(ptr %frame, {_KERNEL}) {{
    {_get("extension", "ptr", "frame", frame.CallFrame, "extension_start")}
    %is_plain = icmp eq ptr %extension, null
    br i1 %is_plain, label %run, label %look
look:
    {_get("type", "i32", "extension", frame.Extension, "type")}
    %is_question = icmp eq i32 %type, {frame.METADATA_EXTENSION}
    br i1 %is_question, label %answer, label %run
answer:
    {_get("metadata", "ptr", "extension", frame.Extension, "metadata")}
    {_field("version", "metadata", frame.Metadata, "version")}
    {_set("version", frame.Version, major=f"i32 {frame.MAJOR}", minor=f"i32 {frame.MINOR}")}
    ret ptr null
run:
    %error = call ptr @execute(ptr %frame, {_KERNEL})
    ret ptr %error
}}
"""

_DECLARATIONS = r"""
declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @madvise(i64, i64, i32)
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
@out_of_memory = private constant [14 x i8] c"Out of memory\00"
"""

TEXT = "".join(
    [
        _DECLARATIONS,
        _IS_INSIDE,
        _WAIT,
        _CLAIM,
        _WORK,
        _WORK_WITHOUT_DENORMALS,
        _LEAVE,
        _HELP,
        _ASK_FOR_HELP,
        _COPY_ADDRESSES,
        _ASK_FOR_HUGE_PAGES,
        _ERROR,
        _EXECUTE,
        _HANDLE,
    ]
)
