"""One file for each operator: its checks, shapes, autograd and dispatch.

An operator takes only calls that it is sure stock would accept. For any other it returns None, and
its caller runs the stock operator, which raises its own errors.
"""
