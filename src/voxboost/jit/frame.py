"""The block of int64 words that a launch shares with its kernel: this header, then the arguments."""

NEXT_THREAD, THREADS, TASKS, COUNTERS, SCRATCH, SCRATCH_BYTES = range(6)
HEADER = 6
COUNTER_STRIDE = 8  # words between the threads' task counters: one cache line
