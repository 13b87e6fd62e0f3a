"""The C interface, the files, and the other processors and systems."""

import os
import re
import shutil
from pathlib import Path

import libraries
import pytest
import torch
from libraries import Function, build, error, labels_from_c, result_from_c, run
from support import documented
from torch import nn

import voxboost
from voxboost.cpu import convolution
from voxboost.exporting import archive, targets

pytestmark = pytest.mark.skipif(targets.own_name() != "linux-x86_64", reason="its tools are that system's")

NAMES = {1: 'left */ #error "/* ??/', 2: "back\\", 7: "Leber\u202e ö\n#error $name %s"}
X = torch.randn(1, 1, 16, 16, 16, generator=torch.Generator().manual_seed(2))
VOLUME = torch.randn(1, 21, 9, 30, generator=torch.Generator().manual_seed(3))


def network():
    torch.manual_seed(1)
    layers = nn.Conv3d(1, 16, 1), nn.InstanceNorm3d(16), nn.ReLU(), nn.Conv3d(16, 16, 3, 1, 1), nn.Conv3d(16, 3, 1)
    return nn.Sequential(*layers).requires_grad_(False)


@pytest.fixture(scope="module")
def whole_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    voxboost.export(
        network(), X, folder, labels=NAMES, normalisation="*/ none \\", spacing=[1, 2, 0.5], orientation="LPS"
    )
    build(folder, "-g")
    return folder


@pytest.fixture
def library(whole_library, tmp_path):
    return shutil.copytree(whole_library, tmp_path / "library")


def assert_is_right(folder, *threads, **options):
    assert error(result_from_c(folder, X, *threads, **options), network()(X)) < 1e-4
    assert torch.equal(
        labels_from_c(folder, VOLUME, *threads, **options), voxboost.segment(network(), VOLUME, 16).float()
    )


def test_it_needs_only_the_c_library_and_has_no_state(library):
    listed = [line.split()[-2:] for line in run("nm", "model.a", folder=library).splitlines() if " " in line]
    defined = {name for kind, name in listed if kind != "U"}
    assert all(re.match("model_|voxboost_", name) for kind, name in listed if kind in "TRD")
    needed = {name for kind, name in listed if kind == "U"} - defined
    assert {re.sub("_.*", "", name) for name in needed} == {
        "mmap",
        "munmap",
        "madvise",
        "pthread",
        "sem",
        "sched",
        "usleep",
        "strcmp",
    }
    assert not re.search(r"(?m)^\.(t?bss|t?data) +[1-9]", run("size", "-A", "model.a", folder=library))
    run(
        "cc",
        "-shared",
        "-Wl,--fatal-warnings,-z,text,--whole-archive",
        "model.a",
        "-Wl,--no-whole-archive",
        folder=library,
    )


@pytest.mark.parametrize("threads", range(1, 9))
def test_address_sanitizer_finds_no_error_and_no_leak(threads, library):
    build(library, "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    assert_is_right(library, threads)


@pytest.mark.parametrize("threads", [1, 8])
def test_valgrind_finds_no_error_and_no_leak(threads, library):
    """Unlike the sanitizer, it sees what the kernels themselves read and write."""
    options = "--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=all", "--partial-loads-ok=no"
    assert_is_right(library, threads, prefix=["valgrind", "--fair-sched=yes", *options])


@pytest.mark.parametrize("processor", ["Haswell", "SandyBridge", "Nehalem"])
def test_older_processors_get_their_own_kernels(processor, library):
    assert_is_right(library, 2, prefix=["qemu-x86_64-static", "-cpu", processor])


def test_a_processor_without_kernels_gets_an_error(library):
    said = run("qemu-x86_64-static", "-cpu", "core2duo", "./example", "in", "out", folder=library, status=1)
    assert "no such kernels for this processor" in said


def test_arm(tmp_path):
    assert not voxboost.export(network(), X, tmp_path, target="linux-aarch64").has_run
    build(tmp_path, "-static", compiler="aarch64-linux-gnu-gcc")
    assert_is_right(tmp_path, 3, prefix=["qemu-aarch64-static"])


def test_windows(tmp_path):
    voxboost.export(network(), X, tmp_path, target="windows-x86_64")
    run("x86_64-w64-mingw32-gcc", *libraries.STRICT, "example.c", "model.a", "-o", "example.exe", folder=tmp_path)
    made = Path(__file__).parents[2] / ".emulated" / "windows" / "wine"  # by `make test-windows`; a new one takes long
    wine = {"WINEPREFIX": str(made if made.exists() else tmp_path / "wine"), "WINEDEBUG": "-all"}
    environment = {**os.environ, **wine, "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe="}
    assert_is_right(tmp_path, 3, prefix=["wine"], program="example.exe", env=environment)


def test_two_models_and_many_contexts_in_one_cpp_program(library, one_variant):
    voxboost.export(Function(lambda x: x.flip(1) * 2), torch.ones(2, 3), library / "other", name="other")
    shutil.copy(Path(__file__).with_name("interface.cpp"), library)
    wrapped = "-Wl,--wrap=mmap,--wrap=munmap,--wrap=pthread_create,--whole-archive"
    run(
        "c++",
        *libraries.STRICT,
        "interface.cpp",
        wrapped,
        "model.a",
        "other/other.a",
        "-Wl,--no-whole-archive",
        "-pthread",
        folder=library,
    )
    assert run("./a.out", folder=library) == "|".join(NAMES.values())


def test_the_header_states_what_the_model_expects(library):
    header = (library / "model.h").read_text("utf-8")
    assert "#define MODEL_SPACING {1.0, 2.0, 0.5}" in header and '#define MODEL_ORIENTATION "LPS"' in header
    assert "depth to left, height to posterior, width to superior" in header and "Normalisation: *'/ none" in header
    assert "\u202e" not in header and len(header.splitlines()) < 100


def test_the_manuals_program_builds_with_cmake(library):
    for language, name in ("c", "main.c"), ("cmake", "CMakeLists.txt"):
        (library.parent / name).write_text(dict(documented(language))["export.md"])
    run("sh", "-c", "cmake -B build . && cmake --build build", folder=library.parent)
    assert run("build/viewer", folder=library.parent) == "no error\n"


def test_the_example_refuses_a_file_of_another_size(library):
    for count in (X.numel() - 1, X.numel() + 1):
        torch.zeros(count).numpy().tofile(library / "in.raw")
        assert "exactly 4096 float32 values" in run("./example", "in.raw", "out.raw", folder=library, status=1)
    assert not (library / "out.raw").exists()


@pytest.mark.parametrize("scale", [1, 1e6], ids=["in range", "beyond float16"])
def test_half_precision(scale, tmp_path, monkeypatch, one_variant):
    monkeypatch.setattr(convolution, "LEAST_NARROWED_BYTES", 0)
    model = nn.Sequential(nn.Conv3d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv3d(32, 32, 3, padding=1))
    x = torch.randn(1, 32, 16, 16, 16)
    voxboost.export(model.requires_grad_(False), x, tmp_path, precision="half")
    build(tmp_path)
    assert 5e-5 < error(result_from_c(tmp_path, x * scale), model(x * scale)) < 1e-2


def test_a_library_that_differs_from_the_model_is_not_written(tmp_path, one_variant):
    calls = iter(range(1, 9))
    with pytest.raises(ValueError, match=r"differs from the model by 0\.5"):
        voxboost.export(Function(lambda x: x * next(calls)), torch.ones(2, 3), tmp_path / "library")
    assert not list(tmp_path.iterdir())


def test_a_blank_example_hides_no_difference(tmp_path, one_variant):
    calls = iter(range(1, 9))
    with pytest.raises(ValueError, match="differs from the model"):
        voxboost.export(Function(lambda x: x * next(calls)), torch.zeros(2, 3), tmp_path)


def test_only_an_earlier_exports_files_are_replaced(library, monkeypatch):
    before = {path: path.read_bytes() for path in library.iterdir()}
    arguments = {"labels": NAMES, "normalisation": "*/ none \\", "spacing": [1, 2, 0.5], "orientation": "LPS"}
    voxboost.export(network(), X, library, **arguments)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"^cannot write \S+model.a: No space"):
        patch.setattr(archive, "write", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        voxboost.export(network(), X, library)
    assert {path: path.read_bytes() for path in library.iterdir()} == before
    for name in ("model.h", "model.a", "example.c"):
        (library / name).write_bytes(b"/* mine */" + before[library / name])
        with pytest.raises(ValueError, match=f"{name} has been edited"):
            voxboost.export(network(), X, library)
        (library / name).write_bytes(before[library / name])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": "my model"}, "must be a letter"),
        ({"name": "pthread"}, "clash"),
        ({"name": "stdio"}, "clash"),
        ({"target": "macos"}, "linux-arm64"),
        ({"precision": "int8"}, "precision must be"),
        ({"folder": __file__}, "is not a folder"),
        ({"example": (X, X)}, "one tensor"),
        ({"example": X.double()}, "float32"),
        ({"example": X[:, [0, 0]]}, r"fails on \[1, 2, 16"),
        ({"example": X[[0, 0]], "mirror": [0]}, "batch of several"),
        ({"model": network().half()}, r"\.float\(\)"),
        ({"regions": [1, 2]}, "2 regions"),
        ({"orientation": "RAR"}, "three directions"),
    ],
)
def test_bad_options(change, words, tmp_path):
    with pytest.raises((ValueError, TypeError), match=words):
        voxboost.export(**{"model": network(), "example": X, "folder": tmp_path / "library", **change})
    assert not list(tmp_path.iterdir())
