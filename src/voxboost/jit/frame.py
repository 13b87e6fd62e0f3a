"""The block of int64 words that a launch shares with its kernel: this header, the arguments, then a task
counter for each thread, from the word that COUNTERS gives."""

NEXT_THREAD, THREADS, FIRST_TASK, TASKS, COUNTERS, SCRATCH, SCRATCH_BYTES = range(7)
HEADER = 7
COUNTER_STRIDE = 8  # words between the threads' task counters: one cache line

ENTRY_POINT = "kernel"  # the function that takes it
