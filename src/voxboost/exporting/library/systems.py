"""What the library asks of Linux and of Windows: memory, threads and semaphores."""

from voxboost.exporting.library.c_functions import VOID, WORD, Function
from voxboost.jit.values import Pointer, Value

SEMAPHORE_WORDS = 16  # room for any C library's sem_t


class Linux:
    PAUSES = "sched_yield", "usleep"  # for a waiting thread to call with the number 1
    READ_AND_WRITE, PRIVATE_AND_ANONYMOUS, HUGE_PAGES = 3, 0x22, 14
    MASK_WORDS = 128

    def __init__(self, f: Function) -> None:
        self._f = f

    def allocate(self, size: Value) -> Value:
        """The address of zeros that fill whole pages, or 0."""
        f = self._f
        address = f.call_named("mmap", 0, size, self.READ_AND_WRITE, self.PRIVATE_AND_ANONYMOUS, -1, 0, result=WORD)
        with f.when(~address.equals(-1)):
            f.call_named("madvise", address, size, self.HUGE_PAGES)
        return address.equals(-1).choose(0, address)

    def free(self, address: Value, size: Value) -> None:
        self._f.call_named("munmap", address, size)

    def processors(self) -> Value:
        """That this process may run on."""
        f, count = self._f, self._f.variable(0)
        mask = f.local_words(self.MASK_WORDS)
        with f.when(f.call_named("sched_getaffinity", 0, 8 * self.MASK_WORDS, mask.address()).equals(0)):
            for bit in f.range(64 * self.MASK_WORDS):
                count.value += (mask[bit // 64] >> (bit % 64)) & 1
        return count.value

    def start_thread(self, handle: Pointer, function: Value, argument: Value) -> Value:
        """Gives whether it could."""
        return self._f.call_named("pthread_create", handle.address(), 0, function, argument).equals(0)

    def join_thread(self, handle: Pointer) -> None:
        self._f.call_named("pthread_join", handle[0], 0)

    def make_semaphore(self, semaphore: Pointer) -> Value:
        """Gives whether it could."""
        return self._f.call_named("sem_init", semaphore.address(), 0, 0).equals(0)

    def drop_semaphore(self, semaphore: Pointer) -> None:
        self._f.call_named("sem_destroy", semaphore.address())

    def post(self, semaphore: Pointer) -> None:
        self._f.call_named("sem_post", semaphore.address())

    def try_to_take(self, semaphore: Pointer) -> Value:
        """Without waiting. Gives whether it could."""
        return self._f.call_named("sem_trywait", semaphore.address()).equals(0)

    def wait(self, semaphore: Pointer) -> None:
        has_it = self._f.variable(0)
        for _ in self._f.until(has_it, 1):  # a signal's handler interrupts it
            has_it.value = self._f.call_named("sem_wait", semaphore.address()).equals(0).choose(1, 0)


class Windows:
    PAUSES = "SwitchToThread", "Sleep"
    COMMIT_AND_RESERVE, READ_AND_WRITE, RELEASE = 0x3000, 4, 0x8000
    ALL_GROUPS, FOR_EVER, LARGEST_COUNT = 0xFFFF, 0xFFFFFFFF, 0x7FFFFFFF

    def __init__(self, f: Function) -> None:
        self._f = f

    def allocate(self, size: Value) -> Value:
        return self._f.call_named("VirtualAlloc", 0, size, self.COMMIT_AND_RESERVE, self.READ_AND_WRITE, result=WORD)

    def free(self, address: Value, size: Value) -> None:
        self._f.call_named("VirtualFree", address, 0, self.RELEASE)

    def processors(self) -> Value:
        return self._f.call_named("GetActiveProcessorCount", self.ALL_GROUPS)

    def start_thread(self, handle: Pointer, function: Value, argument: Value) -> Value:
        handle[0] = self._f.call_named("CreateThread", 0, 0, function, argument, 0, 0, result=WORD)
        return ~handle[0].equals(0)

    def join_thread(self, handle: Pointer) -> None:
        self.wait(handle)
        self.drop_semaphore(handle)

    def make_semaphore(self, semaphore: Pointer) -> Value:
        semaphore[0] = self._f.call_named("CreateSemaphoreW", 0, 0, self.LARGEST_COUNT, 0, result=WORD)
        return ~semaphore[0].equals(0)

    def drop_semaphore(self, semaphore: Pointer) -> None:
        with self._f.when(~semaphore[0].equals(0)):
            self._f.call_named("CloseHandle", semaphore[0], result=VOID)

    def post(self, semaphore: Pointer) -> None:
        self._f.call_named("ReleaseSemaphore", semaphore[0], 1, 0)

    def try_to_take(self, semaphore: Pointer) -> Value:
        return self._f.call_named("WaitForSingleObject", semaphore[0], 0).equals(0)

    def wait(self, semaphore: Pointer) -> None:
        self._f.call_named("WaitForSingleObject", semaphore[0], self.FOR_EVER)
