"""Each file hooks one place in another package. It has `install(module, settings)`, which returns how to undo it."""
