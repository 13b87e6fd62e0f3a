"""What can be seen of the Arm kernels on any machine: their inner loops' spills, and llvm-mca's prediction for them."""

import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Hashable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from voxboost.accelerate import accelerate
from voxboost.bench import networks
from voxboost.bench.studies.findings import Findings, Inputs
from voxboost.cpu import self_test
from voxboost.eager import watching
from voxboost.jit import compiler, machine
from voxboost.jit.machine import Machine
from voxboost.plan import plans
from voxboost.runtime.executable import Instruction

METHOD = (
    "Predictions, not measurements. Each kernel is compiled for each core, and llvm-mca runs its products' innermost "
    "loops as if all data were in the first cache. A figure is those loops' median of cycles for a multiply-add of 4 "
    "floats, and 'at best' is that for multiply-adds alone. LLVM models every Apple core as a 2013 one, with 3 such "
    "units where an M1 has 4. Spills are the most vectors that any innermost loop stores on the stack."
)
CORES = {
    "Neoverse N1": "neoverse-n1",
    "Neoverse V1": "neoverse-v1",
    "Neoverse V2": "neoverse-v2",
    "Apple M1": "apple-m1",
}
_LEAST_MULTIPLICATIONS = 8  # in a loop that counts
_LEAST_PRODUCT_SHARE = 0.4
_ITERATIONS = 100


class Loop(NamedTuple):
    instructions: list[str]

    @property
    def multiplications(self) -> int:
        return sum(bool(re.match(r"fml[as](\.4s|\s.*\.4s)", line)) for line in self.instructions)

    @property
    def is_product(self) -> bool:
        """Of matrices, as against a transform or an activation."""
        return self.multiplications >= _LEAST_PRODUCT_SHARE * len(self.instructions)

    @property
    def spills(self) -> int:
        """Vector registers that it stores on the stack, which Apple's code also reaches from below the frame."""
        has_frame = not any(re.match(r"add\s+x29,", line) for line in self.instructions)  # or else it walks an array
        stack = r"sp\b|x29, #-" if has_frame else r"sp\b"
        return sum(bool(re.match(rf"stu?[rp]\s+q.*\[({stack})", line)) for line in self.instructions)


def target_for(cpu: str) -> Machine:
    return Machine(machine.NEON, "arm64-apple-darwin" if "apple" in cpu else "aarch64-unknown-linux-gnu", cpu)


def inner_loops(assembly: str) -> Iterator[Loop]:
    """Those that are one block which branches to itself, and that multiply."""
    for label, body in re.findall(r"^(\.?LBB\w+):.*\n((?:\s.*\n)+)", assembly, re.MULTILINE):
        lines = [line.strip() for line in body.splitlines()]
        end = next((at for at, line in enumerate(lines) if line.split()[-1:] == [label]), 0)
        if (loop := Loop(lines[:end])).multiplications >= _LEAST_MULTIPLICATIONS:
            yield loop


def _exercise() -> None:
    """A narrow patch of nnU-Net in both directions, and the layers that it lacks."""
    x = torch.empty(1, 1, 64, 64, 64)
    accelerate(networks.nnunet(25, (32, 64, 128, 256)))(x).sum().backward()
    others = nn.Conv3d(1, 32, 7, padding=3), nn.Conv3d(32, 32, 5, padding=2, groups=32), nn.Conv3d(32, 2, 3, padding=1)
    accelerate(nn.Sequential(*others))(x).sum().backward()
    with torch.no_grad():
        accelerate(nn.Sequential(nn.Conv3d(1, 32, 1), nn.Conv3d(32, 128, 1), nn.GELU(), nn.Conv3d(128, 32, 1)))(x)
    accelerate(nn.Bilinear(100, 200, 300))(
        *(torch.empty(50, size, requires_grad=True) for size in (100, 200))
    ).sum().backward()


def _compile_all(cpus: list[str]) -> dict[str, dict[str, list[Loop]]]:
    """By core and by kernel. It changes this process for good."""
    launched: dict[tuple[Any, Hashable], None] = {}
    watching.is_torch_supported()  # while kernels still run
    machine.host, self_test.failure = (lambda: target_for(cpus[0])), (lambda: None)  # type: ignore[assignment]

    def only_note(steps: list[Instruction], openmp: object) -> Any:
        launched.update({(step.routine, step.spec): None for step in steps if step.routine})
        return SimpleNamespace(run=lambda addresses: None)

    plans.Executable = only_note  # type: ignore[assignment, misc]
    torch.set_num_threads(2)
    _exercise()
    found: dict[str, dict[str, list[Loop]]] = {cpu: {} for cpu in cpus}
    for each, spec in launched:
        ir = each.ir(spec, machine.host())
        for cpu in cpus if "fmul" in ir else ():
            found[cpu].setdefault(each.short_name, []).extend(inner_loops(compiler.assembly(ir, target_for(cpu))))
    return found


def loops_for(cpus: list[str]) -> dict[str, dict[str, list[Loop]]]:
    done = subprocess.run([sys.executable, "-m", __name__, *cpus], capture_output=True, text=True, check=True)
    return {
        cpu: {name: [Loop(*each) for each in loops] for name, loops in kernels.items() if loops}
        for cpu, kernels in json.loads(done.stdout).items()
    }


def _llvm_mca() -> str:
    found = [path for folder in os.get_exec_path() for path in Path(folder).glob("llvm-mca*")]
    if not found:
        raise ValueError("this suite needs llvm-mca, from LLVM 19 or later")
    return str(max(found, key=lambda path: path.name))  # the latest, where their names have versions


def _cycles(program: str, cpu: str, loop: Loop) -> float:
    command = program, f"-mtriple={target_for(cpu).triple}", f"-mcpu={cpu}", f"-iterations={_ITERATIONS}"
    report = subprocess.run(command, input="\n".join(loop.instructions), capture_output=True, text=True)
    if not (total := re.search(r"Total Cycles:\s+(\d+)", report.stdout)):
        raise ChildProcessError(f"llvm-mca failed: {report.stderr.strip()[:200]}")
    return round(int(total[1]) / _ITERATIONS / loop.multiplications, 3)


def run(inputs: Inputs) -> Findings:
    program, found = _llvm_mca(), Findings(method=METHOD)
    ideal, loops = Loop([f"fmla v{i}.4s, v30.4s, v31.s[0]" for i in range(24)]), loops_for(list(CORES.values()))
    found.rows["at best"] = {core: _cycles(program, cpu, ideal) for core, cpu in CORES.items()}
    for core, cpu in CORES.items():
        for name, own in loops[cpu].items():
            if not (products := [loop for loop in own if loop.is_product]):
                continue
            row = found.rows.setdefault(name, {"spills": 0})
            row[core] = statistics.median(_cycles(program, cpu, loop) for loop in products)
            row["spills"] = max(row["spills"], *(loop.spills for loop in own))
    found.at_most("most spills in an inner loop", max(row.get("spills", 0) for row in found.rows.values()), 0)
    return found


if __name__ == "__main__":
    print(json.dumps(_compile_all(sys.argv[1:])))
