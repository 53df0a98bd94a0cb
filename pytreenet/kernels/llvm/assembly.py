"""From a written `Program` to a whole LLVM module, for a number of members and threads.

Under `vmap`, one call runs the kernel for each *member*. A task then knows its member, and its
buffers start at that member's part, so that a kernel need know nothing about it.
"""

import math
from dataclasses import dataclass

from pytreenet.kernels.llvm.memory import LINE, Buffer
from pytreenet.kernels.llvm.program import Phase, Program
from pytreenet.kernels.llvm.values import Index, Int, ravel, round_up, unravel

# Waking a thread takes about as long as this many cycles of work.
_CYCLES_FOR_A_THREAD = 40_000

# A core reads about so much from beyond its own caches, which bounds a kernel of little arithmetic.
_BYTES_IN_A_CYCLE = 6


@dataclass(frozen=True)
class Level:
    """One `vmap`: the number of its members, and for each input whether it has that axis."""

    count: int
    has_axis: tuple[bool, ...]


@dataclass(frozen=True)
class Module:
    """LLVM text that defines `@handler`, whose last result is `scratch` float32 of memory."""

    text: str
    scratch: int


def assemble(program: Program, name: str, levels: tuple[Level, ...], cores: int) -> Module:
    """`levels` are the vmaps, outermost first. `name` is for the error of checked mode."""
    members = math.prod(level.count for level in levels)
    cycles = members * sum(phase.cycles for phase in program.phases)
    cycles = max(cycles, _bytes_of_arrays(program, levels) / _BYTES_IN_A_CYCLE)
    most_tasks = members * max(phase.tasks for phase in program.phases)
    threads = max(1, min(cores, most_tasks, int(cycles // _CYCLES_FOR_A_THREAD)))

    functions, entries, tasks = [], [], 0
    for number, phase in enumerate(program.phases):
        functions.append(_function(program, phase, f"@phase{number}", levels))
        end = tasks + members * phase.tasks
        entries.append(f"{{i64, i64, ptr}} {{i64 {tasks}, i64 {end}, ptr @phase{number}}}")
        tasks = end
    shared, private = _room(program.buffers["shared"]), _room(program.buffers["private"])
    scratch = max(1, members * shared + threads * private)
    outputs = program.buffers["output"]
    sizes = [members * each.size * each.dtype.itemsize for each in outputs] + [4 * scratch]
    message = f"The kernel {name} went outside one of its buffers."
    counts = f"i64 {len(entries)}, i64 {tasks}, i64 {threads}"
    arguments = f"ptr %frame, ptr @phases, {counts}, ptr @sizes, ptr @message"
    handler = f"""
        @phases = private constant [{len(entries)} x {{i64, i64, ptr}}] [{", ".join(entries)}]
        @sizes = private constant [{len(sizes)} x i64] [{", ".join(f"i64 {n}" for n in sizes)}]
        @message = private constant [{len(message.encode()) + 1} x i8] c"{message}\\00"
        declare ptr @pytreenet_handle(ptr, ptr, i64, i64, i64, ptr, ptr)
        define ptr @handler(ptr %frame) nounwind {{
            %error = call ptr @pytreenet_handle({arguments})
            ret ptr %error
        }}
    """
    text = "\n".join([*program.code.declarations.values(), *functions, handler])
    return Module(text, scratch)


def _bytes_of_arrays(program: Program, levels: tuple[Level, ...]) -> int:
    """The size of all inputs and results, of all members."""
    total = 0
    for number, buffer in enumerate(program.buffers["input"]):
        copies = math.prod(level.count for level in levels if level.has_axis[number])
        total += copies * buffer.size * buffer.dtype.itemsize
    for buffer in program.buffers["output"]:
        total += math.prod(level.count for level in levels) * buffer.size * buffer.dtype.itemsize
    return total


def _room(buffers: list[Buffer]) -> int:
    """The float32 that these take, if each starts at a cache line."""
    return sum(round_up(buffer.size, LINE) for buffer in buffers)


def _function(program: Program, phase: Phase, name: str, levels: tuple[Level, ...]) -> str:
    """A phase's body, after the instructions that find its task and its buffers."""
    code = program.code
    code.lines = []
    counts = [level.count for level in levels]
    member, task = unravel(Index(code, "%number"), (math.prod(counts), phase.tasks))
    code.do(f"%task = add i64 {task}, 0")

    def place(buffer: Buffer, array: int, offset: Int, is_mapped: bool = False) -> None:
        slot = code.let(f"getelementptr ptr, ptr %addresses, i64 {array}")
        address, distance = code.let(f"load ptr, ptr {slot}"), offset * buffer.dtype.itemsize
        code.do(f"{buffer.start} = getelementptr i8, ptr {address}, i64 {distance}")
        to_next = buffer.size * buffer.dtype.itemsize if is_mapped else 0
        code.do(f"{buffer.start}.next = getelementptr i8, ptr {buffer.start}, i64 {to_next}")

    inputs, outputs = program.buffers["input"], program.buffers["output"]
    position = unravel(member, counts) if levels else ()
    for number, buffer in enumerate(inputs):
        axes = [axis for axis, level in enumerate(levels) if level.has_axis[number]]
        part = ravel([position[axis] for axis in axes], [counts[axis] for axis in axes])
        place(buffer, number, part * buffer.size, is_mapped=len(levels) - 1 in axes)
    for number, buffer in enumerate(outputs, len(inputs)):
        place(buffer, number, member * buffer.size, is_mapped=bool(levels))

    # The scratch holds each member's shared buffers, and then each thread's private ones.
    shared, private = program.buffers["shared"], program.buffers["private"]
    own = Index(code, "%thread") * _room(private) + math.prod(counts) * _room(shared)
    for buffers, offset in ((shared, member * _room(shared)), (private, own)):
        for buffer in buffers:
            place(buffer, len(inputs) + len(outputs), offset)
            offset = offset + _room([buffer])

    signature = f"i1 {name}(ptr %addresses, i64 %number, i64 %thread)"
    ending = ["ret i1 true", "outside:", "ret i1 false", "}"]
    opening = f'define internal {signature} nounwind "prefer-vector-width"="512" {{'
    return "\n".join([opening, *code.lines, phase.body, *ending])
