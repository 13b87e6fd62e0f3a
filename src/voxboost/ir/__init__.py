"""The graph of what is waiting to be computed: one kind of node, its rewrites, and its lowering to a plan."""
