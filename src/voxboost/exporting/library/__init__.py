"""The library's code and data. LLVM compiles all of it, so no C compiler is needed."""
