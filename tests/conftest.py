import locale
import os
import tempfile

import altered_machine
import guard_pages
import pytest
import torch

from voxboost.core import ledger, torch_scripts
from voxboost.eager import tape, watching
from voxboost.jit import machine
from voxboost.plan import cache

pytest.register_assert_rewrite("random_programs")
torch_scripts.let_monai_import()
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports Triton


def pytest_configure(config):
    """Parallel workers inherit this kernel cache."""
    if "VOXBOOST_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="voxboost-")
        config.add_cleanup(folder.cleanup)
        os.environ["VOXBOOST_CACHE_DIR"] = folder.name


@pytest.fixture(autouse=True)
def same_locale():
    """A library that a test loads may switch the process to the C locale, in which later tests cannot read UTF-8."""
    before = locale.setlocale(locale.LC_CTYPE)
    yield
    locale.setlocale(locale.LC_CTYPE, before)


@pytest.fixture(autouse=True)
def nothing_has_been_said(monkeypatch):
    monkeypatch.setattr(ledger, "_known", set())


@pytest.fixture(autouse=True)
def same_thread_count():
    """nnU-Net's export sets its own, and does not put the old one back if it raises."""
    before = torch.get_num_threads()
    yield
    if torch.get_num_threads() != before:
        torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def small_tensors_reach_the_kernels(monkeypatch):
    monkeypatch.setattr("voxboost.ops.handover.ENABLED", False)


@pytest.fixture(autouse=True)
def nothing_is_planned():
    """Tests change the constants and rules that plans follow from."""
    yield
    cache.forget()
    tape.entries.clear()


def pytest_addoption(parser):
    parser.addoption("--guard", choices=["before", "after"], help="put a forbidden page beside every buffer")
    parser.addoption("--tiles-of", help="use this row of the machine table, on this processor's instructions")


@pytest.fixture(scope="session", autouse=True)
def machine_and_guards(request):
    watching.is_torch_supported()  # before any test alters what that check runs on
    with pytest.MonkeyPatch.context() as patch:
        if name := request.config.getoption("--tiles-of"):
            altered_machine.install(patch, getattr(machine, name))
        if side := request.config.getoption("--guard"):
            guard_pages.install(patch, side)
        cache.forget()
        yield
