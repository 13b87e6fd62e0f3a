"""The kernel compiler: builds LLVM IR and compiles it for this processor. It imports no torch."""
