"""The kernel compiler: builds LLVM IR, compiles it for this processor and launches it."""
