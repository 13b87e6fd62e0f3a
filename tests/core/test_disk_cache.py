import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from voxboost.core import disk_cache
from voxboost.jit import machine
from voxboost.jit.builder import Builder
from voxboost.jit.values import Pointer
from voxboost.plan.kernel import Kernel


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXBOOST_CACHE_DIR", str(tmp_path / "cache é"))
    return tmp_path / "cache é"


def had_to_compile():
    """Runs a kernel as a new process would."""
    described = []

    @Kernel
    def fill(k: Builder, spec: float, target: Pointer) -> None:
        described.append(spec)
        target[0] = spec

    target = torch.zeros(1)
    fill(7.0, 1, 1, target=target)
    assert target.item() == 7
    return bool(described)


def test_a_second_process_loads_from_disk():
    assert [had_to_compile(), had_to_compile()] == [True, False]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-9] + b"\xff" + b[-8:]])
def test_a_damaged_entry_is_replaced(folder, damage):
    had_to_compile()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [had_to_compile(), had_to_compile()] == [True, False]


def test_a_folder_that_cannot_be_written(folder, monkeypatch):
    folder.write_text("a file is in the way, which stops even the superuser")
    monkeypatch.setenv("VOXBOOST_CACHE_DIR", str(folder / "inside"))
    assert [had_to_compile(), had_to_compile()] == [True, True]


def test_another_processor_gets_its_own_entry(monkeypatch):
    had_to_compile()
    host = machine.host()
    other = dataclasses.replace(host, cpu=host.isa.baseline_cpu, features="")
    monkeypatch.setattr(machine, "host", lambda: other)
    assert had_to_compile()


def test_the_entries_unused_for_longest_make_room(folder, monkeypatch):
    for age, key in enumerate(["new", "old", "used", "oldest"]):
        disk_cache.write(key, bytes(1000))
        os.utime(disk_cache._path(key), (1000 - age,) * 2)
    (others := folder / "somebody's.kernel").write_bytes(b"1")
    os.utime(others, (0, 0))
    disk_cache.read("used")
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", 2500)
    disk_cache._make_room.cache_clear()
    disk_cache.write("newest", b"1")
    kept = [key for key in ("newest", "new", "old", "used", "oldest") if disk_cache.read(key)]
    assert kept == ["newest", "new", "used"] and others.exists()


def test_a_named_instruction_set_makes_entries_that_suit_any_such_processor(monkeypatch):
    monkeypatch.setenv("VOXBOOST_ISA", machine.host().isa.name)
    named = machine.host.__wrapped__()
    assert (named.cpu, named.features) == (named.isa.baseline_cpu, "")


def test_readers_never_see_a_mixture_of_writers(folder):
    payloads = [bytes([i]) * 200_000 for i in range(8)]

    def write_then_read(i):
        disk_cache.write("key", payloads[i % 8])
        return disk_cache.read("key")

    with ThreadPoolExecutor(8) as pool:
        assert all(seen in payloads for seen in pool.map(write_then_read, range(200)))
    assert len(list(folder.iterdir())) == 1
