"""What kernels take from the machine: its caches, its quota and its mode for tiny numbers."""

import pytest
import torch
from support import plan_for_threads, thread_count, volume

from voxboost import functional
from voxboost.bench.studies import scaling
from voxboost.jit import machine, resources
from voxboost.ops import handover
from voxboost.plan import threads
from voxboost.plan.plans import Plan
from voxboost.runtime.loop import IF_SET


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


def mounted(*mounts):
    """Each is the group that is shown, the folder under /sys/fs/cgroup, and the controllers; None for version 2."""
    lines = ["20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw"]
    for shown, folder, controllers in mounts:
        filesystem = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw"
        lines.append(f"30 20 0:30 {shown} /sys/fs/cgroup/{folder} rw,nosuid shared:9 - {filesystem}")
    return "\n".join(lines)


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "100000"}


JOB = "cpu,cpuacct/slurm/uid_1/job_7"
HYBRID = mounted(("/", "unified", None), ("/", "cpuset", "cpuset"), ("/", "cpu,cpuacct", "cpu,cpuacct"))
CONTAINER = mounted(("/docker/ab", "cpu,cpuacct", "cpuacct,cpu"))


@pytest.mark.parametrize(
    "mounts, own, files, quota",
    [
        (None, None, {}, None),
        (None, None, {"cpu.max": "max 100000"}, None),
        (None, None, {"cpu.max": "250000 100000"}, 3),
        (None, None, version_1("cpu", -1), None),
        (None, None, version_1("cpu", 50000), 1),
        (None, "0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        (mounted(("/", "", None)), "0::/a:b", {"cpu.max": "600000 100000", "a:b/cpu.max": "200000 100000"}, 2),
        (mounted(("/", "", None)), "0::/../other", {"cpu.max": "300000 100000", "../other/cpu.max": "1 100000"}, 3),
        (
            HYBRID,
            "5:cpuset:/elsewhere\n4:cpu,cpuacct:/slurm/uid_1/job_7/step_0\n1:name=systemd:/slurmd\n0::/slurmd",
            {**version_1(JOB, 500000), **version_1(f"{JOB}/step_0", -1), **version_1("cpu,cpuacct/elsewhere", 1)},
            5,
        ),
        (HYBRID, "4:cpu,cpuacct:/\n0::/", version_1(JOB, 500000), None),
        (CONTAINER, "4:cpuacct,cpu:/docker/ab", version_1("cpu,cpuacct", 200000), 2),
        (CONTAINER, "4:cpuacct,cpu:/", version_1("cpu,cpuacct", 200000), 2),
        (
            CONTAINER,
            "4:cpuacct,cpu:/docker/ab/worker",
            {**version_1("cpu,cpuacct", 600000), **version_1("cpu,cpuacct/worker", 300000)},
            3,
        ),
        (mounted(("/", r"my\040cpu", "cpu")), "1:cpu:/job\nrubbish", version_1("my cpu/job", 100000), 1),
    ],
)
def test_threads_keep_within_a_containers_quota(mounts, own, files, quota, tmp_path, monkeypatch):
    write(tmp_path / "sys/fs/cgroup", files)
    write(tmp_path / "proc/self", {name: text for name, text in [("mountinfo", mounts), ("cgroup", own)] if text})
    monkeypatch.setattr(resources, "_ROOT", tmp_path)
    monkeypatch.setattr(resources, "cpu_quota", resources.cpu_quota.__wrapped__)
    with thread_count(8):
        assert threads.count() == (quota or 8)


def test_blocks_follow_the_real_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_CACHES", tmp_path)
    assert machine._with_own_caches(machine.AVX2) == machine.AVX2
    write(tmp_path, {"index2/level": "2", "index2/size": "1280K", "index3/level": "3", "index3/size": "12288K"})
    isa = machine._with_own_caches(machine.AVX2)
    assert (isa.level2_bytes, isa.block_bytes) == (1280 << 10, 2 << 20)


@pytest.mark.skipif(not machine.host().isa.slows_on_denormals, reason="nothing is flushed here")
def test_denormals_are_flushed_inside_a_convolution_and_nowhere_else():
    tiny = volume(1, 16, 24, 24, 24) * 1e-41
    assert not functional.conv3d(tiny, torch.ones(16, 16, 1, 1, 1)).any()
    assert torch.equal((tiny * 2) != 0, tiny != 0) and tiny.any()  # on every thread that ran the kernel


def test_more_threads_leave_more_small_calls_to_stock(monkeypatch):
    monkeypatch.setattr(handover, "ENABLED", True)
    x, answers = volume(1, 32, 20, 20, 20), []
    for count in (2, 64):
        monkeypatch.setattr(threads, "count", lambda count=count: count)
        answers.append(handover.applies(handover.norm, x))
    assert answers == [False, True]


def test_a_deep_layer_has_work_for_64_threads(monkeypatch):
    x, weight, counts = volume(1, 256, 16, 16, 16), torch.randn(256, 256, 3, 3, 3, requires_grad=True), []
    monkeypatch.setattr(Plan, "_link", lambda plan, launches, link=Plan._link: link(plan, note(launches)))
    plan_for_threads(monkeypatch, 64)

    def note(launches):
        counts.extend(each.tasks for each in launches if each.work > 1e6 and each.context.when != IF_SET)
        return launches

    y = functional.conv3d(x, weight, padding=1)
    assert min(counts[-3:]) >= 48 and torch.allclose(y, torch.conv3d(x, weight, padding=1), atol=2e-2)
    y.sum().backward()
    assert min(counts[-2:]) >= 32
    assert scaling.makespan([3, 1, 1, 1, 2], 2) == pytest.approx(5, abs=1e-3)
