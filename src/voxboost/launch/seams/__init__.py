"""Each file hooks one place in another package.

Its `install(module, settings, gpu)` returns how to undo that. `gpu` says whether calls on a GPU are accelerated too.
"""
