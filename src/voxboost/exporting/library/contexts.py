"""A context, which is one block of memory and a team of threads, and the functions that make and use one."""

import enum
import math

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.exporting.library import processors, programs, systems, window_kernels
from voxboost.exporting.library.c_functions import C_INT, VOID, WORD, Function, Module
from voxboost.exporting.library.contents import ATTEMPTS, Contents, Tables, Variant
from voxboost.jit import frame
from voxboost.jit.machine import CACHE_LINE
from voxboost.jit.routine import Routine
from voxboost.jit.values import Index, Pointer, Value
from voxboost.runtime import executable, loop

MOST_THREADS = 1024
ADDRESSES = "addresses"  # a table: that of the data, and then the table of kernels
_MOST_ARGUMENTS = 9  # of the kernels that the library launches by itself
_COUNTERS = frame.HEADER + _MOST_ARGUMENTS


class Status(enum.IntEnum):
    OK = 0
    INVALID_ARGUMENT = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    NO_THREADS = enum.auto()
    UNSUPPORTED_PROCESSOR = enum.auto()
    BUSY = enum.auto()
    NOT_FINITE = enum.auto()


MESSAGES = {
    Status.OK: "no error",
    Status.INVALID_ARGUMENT: "a pointer is null or misaligned, buffers overlap, or a number is out of range",
    Status.OUT_OF_MEMORY: "there is not enough memory",
    Status.NO_THREADS: "the system cannot start that many threads",
    Status.UNSUPPORTED_PROCESSOR: "the library has no such kernels for this processor",
    Status.BUSY: "another call is using this context",
    Status.NOT_FINITE: "the volume, or the network's result for it, has NaN or infinite values",
}


class _Field(enum.IntEnum):
    """A context's first words. Those from FRAME on are the addresses of its other parts."""

    BYTES = 0
    THREADS = enum.auto()
    HELPERS = enum.auto()  # that have been started
    VARIANT = enum.auto()
    IS_BUSY = enum.auto()
    FUNCTION = enum.auto()  # for the helpers to run next, or 0 for them to end
    FRAME = enum.auto()
    BEGUN = enum.auto()  # this and the next are semaphores
    ENDED = enum.auto()
    HANDLES = enum.auto()
    BLOCKS = enum.auto()
    WORKSPACE = enum.auto()
    RESULT = enum.auto()  # of one member of an ensemble
    ARENA = enum.auto()


class Context:
    """One that a function has been given."""

    def __init__(self, f: Function, address: Value) -> None:
        self._f, self.address, self.fields = f, address, f.words(address)

    def part(self, field: _Field) -> Pointer:
        return self._f.words(self.fields[field])

    def take(self) -> None:
        """Returns from the function if another call has it."""
        self._f.give_if(~(self.fields + _Field.IS_BUSY).update("xchg", 1).equals(0), Status.BUSY)

    def release(self) -> None:
        (self.fields + _Field.IS_BUSY).update("xchg", 0)

    def launch(self, kernel: Variant, routine: Routine, tasks: Index, /, **arguments: Index | Pointer) -> None:
        """On all of its threads."""
        own, values = self.part(_Field.FRAME), [arguments[name] for name in routine.kinds]
        assert len(values) <= _MOST_ARGUMENTS
        for number, each in enumerate(values, frame.HEADER):
            own[number] = each.address() if isinstance(each, Pointer) else each
        own[frame.TASKS] = tasks
        self._f.call_named("launch", self.address, kernel, result=VOID)

    def evaluate(self, member: Value, is_for_window: bool, x: Value, y: Value) -> None:
        self._f.call_named("evaluate", self.address, member, int(is_for_window), x, y, result=VOID)


def data_at(f: Function, offset: Index) -> Value:
    return f.words(f.address_of(ADDRESSES))[0] + offset


def _kernels(f: Function) -> Pointer:
    return f.words(f.address_of(ADDRESSES)) + 1


def are_unusable(f: Function, *buffers: tuple[Value, Index, int]) -> Value:
    """Each is an address, a size and an alignment."""
    is_bad = f.integer(0) > 0
    for number, (start, size, alignment) in enumerate(buffers):
        is_bad |= start.equals(0) | ((start & (alignment - 1)) > 0)
        for other, other_size, _ in buffers[:number]:
            is_bad |= (start < other + other_size) & (other < start + size)
    return is_bad


class Contexts:
    """Defines the functions, the private ones first."""

    def __init__(self, module: Module, contents: Contents, tables: Tables) -> None:
        self._module, self._contents, self._tables = module, contents, tables
        self._system = systems.Windows if contents.target.is_windows else systems.Linux
        processors.define_level(module, "level", contents.target.is_x86)
        for define in (
            *(self._threads, self._variant, self._help, self._launch, self._evaluate),
            *(self._memory_bytes, self._destroy, self._create, self._kernels, self._run, self._texts),
        ):
            define()

    def _public(self, name: str) -> str:
        return f"{self._contents.name}_{name}"

    def _threads(self) -> None:
        """From the number that was asked for, or 0 if that is out of range."""
        with self._module.function("threads", WORD, WORD, is_public=False) as f:
            (asked,) = f.parameters
            with f.when(asked.equals(0)):
                f.give(self._system(f).processors().maximum(1).minimum(MOST_THREADS))
            f.give(((asked < 0) | (asked > MOST_THREADS)).choose(0, asked))

    def _variant(self) -> None:
        """The first for this many threads that the processor can run, and that has the name, if one is given; or 0."""
        with self._module.function("variant", WORD, WORD, WORD, is_public=False) as f:
            (threads, name), level = f.parameters, f.call_named("level", result=WORD)
            for number in f.range(self._tables.variant_count):
                variant = f.words(data_at(f, self._tables.variants)) + number * len(Variant)
                with f.when((variant[Variant.LEVEL] <= level) & (threads <= variant[Variant.MOST_THREADS])):
                    f.give_if(name.equals(0), variant.address())
                    is_named = f.call_named("strcmp", name, data_at(f, variant[Variant.NAME])).equals(0)
                    f.give_if(is_named, variant.address())
            f.give(0)

    def _layout(self, variant: Pointer, threads: Value) -> tuple[dict[_Field, Index], Value]:
        """The offset of each part of a context, and its size."""
        contents = self._contents
        sizes: dict[_Field, Index] = {
            _Field.FRAME: 8 * (_COUNTERS + frame.COUNTER_STRIDE * threads),
            _Field.BEGUN: 8 * systems.SEMAPHORE_WORDS,
            _Field.ENDED: 8 * systems.SEMAPHORE_WORDS,
            _Field.HANDLES: 8 * threads,
            _Field.BLOCKS: 8 * programs.BLOCKS,
            _Field.WORKSPACE: loop.workspace_bytes(self._tables.frame_words, threads),
            _Field.RESULT: 4 * math.prod(contents.output_shape) * (len(contents.members) > 1),
            _Field.ARENA: variant[Variant.ARENA_BYTES] + threads * variant[Variant.SCRATCH_BYTES],
        }
        offsets: dict[_Field, Index] = {}
        end = threads * 0 + round_up(8 * len(_Field), CACHE_LINE)
        for field, size in sizes.items():
            offsets[field], end = end, end + (size + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
        return offsets, end

    def _help(self) -> None:
        """A helper thread's whole life."""
        with self._module.function("help", WORD, WORD, is_public=False) as f:
            context, system = Context(f, *f.parameters), self._system(f)
            for _ in f.until(f.variable(0), 1):
                system.wait(context.part(_Field.BEGUN))
                f.give_if(context.fields[_Field.FUNCTION].equals(0), 0)
                f.call(context.fields[_Field.FUNCTION], context.fields[_Field.FRAME])
                system.post(context.part(_Field.ENDED))

    def _launch(self) -> None:
        """Of the kernel that this field of the variant names, once its arguments and tasks are in the frame."""
        with self._module.function("launch", VOID, WORD, WORD, is_public=False) as f:
            context, system = Context(f, f.parameters[0]), self._system(f)
            own, variant, threads = (
                context.part(_Field.FRAME),
                context.part(_Field.VARIANT),
                context.fields[_Field.THREADS],
            )
            own[frame.NEXT_THREAD], own[frame.THREADS], own[frame.COUNTERS] = 0, threads, _COUNTERS
            own[frame.SCRATCH], own[frame.SCRATCH_BYTES] = context.fields[_Field.ARENA], variant[Variant.SCRATCH_BYTES]
            for thread in f.range(threads):
                own[_COUNTERS + thread * frame.COUNTER_STRIDE] = 0
            context.fields[_Field.FUNCTION] = function = _kernels(f)[variant[f.parameters[1]]]
            for _ in f.range(threads - 1):
                system.post(context.part(_Field.BEGUN))
            f.call(function, own.address())
            for _ in f.range(threads - 1):
                with f.when(~system.try_to_take(context.part(_Field.BEGUN))):  # a helper that is late is not waited for
                    system.wait(context.part(_Field.ENDED))
            f.give()

    def _evaluate(self) -> None:
        """Of one member, on an input and into an output."""
        with self._module.function("evaluate", VOID, *[WORD] * 5, is_public=False) as f:
            address, member, is_for_window, x, y = f.parameters
            context, (yielding, sleeping) = Context(f, address), map(f.address_of, self._system.PAUSES)
            blocks, workspace, data = context.part(_Field.BLOCKS), context.part(_Field.WORKSPACE), data_at(f, 0)
            for block, start in {
                executable.WORKSPACE: workspace.address(),
                programs.ARENA: context.fields[_Field.ARENA],
                programs.DATA: data,
                programs.WEIGHTS: data + f.words(data + self._tables.weights)[member],
                programs.INPUT: x,
                programs.OUTPUT: y,
            }.items():
                blocks[block] = start
            table = f.words(data + context.part(_Field.VARIANT)[Variant.PROGRAMS])
            for attempt in f.range(ATTEMPTS):
                program = table + 2 * ((2 * member + is_for_window) * ATTEMPTS + attempt)
                workspace[loop.POSITION], workspace[loop.IS_OVER] = program[0], 0
                context.launch(
                    *(Variant.REPLAY, loop.replay, 1),
                    steps=data,
                    stop=program[1],
                    functions=_kernels(f),
                    blocks=blocks,
                    workspace=workspace,
                    threads=context.fields[_Field.THREADS],
                    yielding=yielding,
                    sleeping=sleeping,
                )
                f.give_if(workspace[loop.POSITION].equals(program[1]))
            f.give()

    def _memory_bytes(self) -> None:
        with self._module.function(self._public("memory_bytes"), WORD, C_INT) as f:
            threads = f.call_named("threads", *f.parameters, result=WORD)
            variant = f.call_named("variant", threads, 0, result=WORD)
            f.give_if(threads.equals(0) | variant.equals(0), 0)
            f.give(self._layout(f.words(variant), threads)[1])

    def _destroy(self) -> None:
        with self._module.function(self._public("destroy"), VOID, WORD) as f:
            context, system = Context(f, *f.parameters), self._system(f)
            f.give_if(context.address.equals(0))
            context.fields[_Field.FUNCTION] = 0
            for _ in f.range(context.fields[_Field.HELPERS]):
                system.post(context.part(_Field.BEGUN))
            for helper in f.range(context.fields[_Field.HELPERS]):
                system.join_thread(context.part(_Field.HANDLES) + helper)
            for semaphore in _Field.BEGUN, _Field.ENDED:
                system.drop_semaphore(context.part(semaphore))
            system.free(context.address, context.fields[_Field.BYTES])
            f.give()

    def _create(self) -> None:
        with self._module.function("create", C_INT, WORD, WORD, WORD, is_public=False) as f:
            (name, asked, answer), system = f.parameters, self._system(f)
            f.give_if(answer.equals(0), Status.INVALID_ARGUMENT)
            f.words(answer)[0] = 0
            f.give_if((threads := f.call_named("threads", asked, result=WORD)).equals(0), Status.INVALID_ARGUMENT)
            variant = f.call_named("variant", threads, name, result=WORD)
            f.give_if(variant.equals(0), Status.UNSUPPORTED_PROCESSOR)
            offsets, size = self._layout(f.words(variant), threads)
            f.give_if((address := system.allocate(size)).equals(0), Status.OUT_OF_MEMORY)
            context = Context(f, address)
            parts = {field: address + offset for field, offset in offsets.items()}
            for field, value in {_Field.BYTES: size, _Field.THREADS: threads, _Field.VARIANT: variant, **parts}.items():
                context.fields[field] = value

            def give_up_unless(has_worked: Value) -> None:
                with f.when(~has_worked):
                    f.call_named(self._public("destroy"), address, result=VOID)
                    f.give(Status.NO_THREADS)

            for semaphore in _Field.BEGUN, _Field.ENDED:
                give_up_unless(system.make_semaphore(context.part(semaphore)))
            for helper in f.range(threads - 1):
                give_up_unless(
                    system.start_thread(context.part(_Field.HANDLES) + helper, f.address_of("help"), address)
                )
                context.fields[_Field.HELPERS] = helper + 1
            f.words(answer)[0] = address
            f.give(Status.OK)
        with self._module.function(self._public("create"), C_INT, C_INT, WORD) as f:
            f.give(f.call_named("create", 0, *f.parameters))
        with self._module.function(self._public("create_with"), C_INT, WORD, C_INT, WORD) as f:
            f.give(f.call_named("create", *f.parameters))

    def _kernels(self) -> None:
        with self._module.function(self._public("kernels"), WORD, WORD) as f:
            context = Context(f, *f.parameters)
            f.give_if(context.address.equals(0), 0)
            f.give(data_at(f, context.part(_Field.VARIANT)[Variant.NAME]))

    def _run(self) -> None:
        contents = self._contents
        inputs, outputs = math.prod(contents.input_shape), math.prod(contents.output_shape)
        with self._module.function(self._public("run"), C_INT, WORD, WORD, WORD) as f:
            address, x, y = f.parameters
            is_bad = address.equals(0) | are_unusable(f, (x, 4 * inputs, 4), (y, 4 * outputs, 4))
            f.give_if(is_bad, Status.INVALID_ARGUMENT)
            context = Context(f, address)
            context.take()
            for member in f.range(len(contents.members)):
                own = context.fields[_Field.RESULT] if len(contents.members) > 1 else y
                context.evaluate(member, False, x, own)
                if own is not y:
                    tasks = ceil_div(outputs, window_kernels.MEAN_TASK)
                    context.launch(Variant.AVERAGE, window_kernels.average, tasks, mean=y, y=own, member=member)
            context.release()
            f.give(Status.OK)

    def _texts(self) -> None:
        tables, text = self._tables, self._tables.data.text
        messages = tables.data.words(word for status in Status for word in (status, text(MESSAGES[status])))
        self._look_up("error_message", messages, len(Status), text("an unknown error"))
        self._look_up("label_name", tables.label_names, len(self._contents.label_names), None)

    def _look_up(self, name: str, table: int, count: int, otherwise: int | None) -> None:
        """In pairs of a number and a text's offset."""
        with self._module.function(self._public(name), WORD, C_INT) as f:
            pairs = f.words(data_at(f, table))
            for i in f.range(count):
                f.give_if(pairs[2 * i].equals(f.parameters[0]), data_at(f, pairs[2 * i + 1]))
            f.give(0 if otherwise is None else data_at(f, otherwise))
