"""Puts torch's state back after an exception that may have come between any two instructions, as Ctrl-C does."""

import contextlib
import sys
import traceback

import torch

from voxboost.core import torch_dispatch, torch_versions
from voxboost.eager.session import state
from voxboost.pending import borrowing


class Snapshot:
    def __init__(self) -> None:
        self._modes, self._profile = torch_versions.function_mode_count(), sys.getprofile()
        self._records = torch.is_grad_enabled()

    def restore(self, error: BaseException) -> None:
        state.watcher = None
        # A context manager that was entered but not left would undo its change whenever the traceback is dropped.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            for each in (frame, frame.f_back):  # the profile hook's caller may not be in the traceback
                if each and each.f_globals is vars(contextlib):
                    with contextlib.suppress(RuntimeError):  # it is still running
                        each.clear()
        if sys.getprofile() is not self._profile:
            sys.setprofile(self._profile)
        while torch_versions.function_mode_count() > self._modes:
            torch_versions.pop_function_mode()
        torch_dispatch.set_trap(False)
        torch.set_grad_enabled(self._records)
        state.watcher, borrowing.loans.is_trusting = None, False
