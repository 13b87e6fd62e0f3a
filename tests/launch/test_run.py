"""`voxboost run`, as whole processes."""

import json
import os
import signal
import subprocess
import sys
import time
import venv

import psutil
import pytest

RUN = [sys.executable, "-m", "voxboost", "run"]
posix = pytest.mark.skipif(sys.platform == "win32", reason="signals and shells")
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

IS_ON = "import sys; print('voxboost.launch.child' in sys.modules)"
NETWORK = """
import torch
from torch import nn
def call(name):
    model = type(name, (nn.Sequential,), {})(nn.Conv3d(16, 16, 3), nn.ReLU())
    with torch.no_grad():
        return model(torch.ones(1, 16, 32, 32, 32))
"""


def run(*arguments, env=None, **options):
    environment = {**os.environ, **(env or {})}
    return subprocess.run([*RUN, *map(str, arguments)], capture_output=True, env=environment, timeout=300, **options)


def run_python(code, *flags, **options):
    done = run(*flags, sys.executable, "-c", code, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def test_arguments_streams_and_exit_status_pass_through():
    code = "import sys; sys.stdout.buffer.write(ascii(sys.argv[1:]).encode() + sys.stdin.buffer.read()); sys.exit('no')"
    arguments = ["a b", "", "--report", "--", "-h", "$HOME;'\"", "é"]
    done = run(sys.executable, "-c", code, *arguments, input=b"\xff\0")
    assert (done.returncode, done.stdout) == (1, ascii(arguments).encode() + b"\xff\0")
    assert done.stderr.decode().splitlines() == [
        "no",
        "voxboost: accelerated nothing. No Python that it reached imported torch.",
    ]
    assert run("--", sys.executable, "-c", "raise SystemExit(37)").returncode == 37


@posix
def test_commands_that_cannot_start(tmp_path):
    (plain := tmp_path / "data.txt").write_text("")
    for command, status, cause in [("no such tool", 127, "no such command"), (plain, 126, "Permission denied")]:
        done = run(command, text=True)
        assert done.returncode == status and cause in done.stderr and len(done.stderr.splitlines()) == 1
    assert "needs a command" in run(text=True).stderr
    done = run("--report", tmp_path / "absent" / "r.txt", "touch", tmp_path / "ran", text=True)
    assert done.returncode == 1 and "cannot write" in done.stderr and not (tmp_path / "ran").exists()


@posix
def test_a_script_without_a_first_line_and_a_closed_error_stream(tmp_path):
    (script := tmp_path / "script").write_text('echo "$1"')
    script.chmod(0o755)
    for ending in ("2>&-", "2>/dev/full"):
        done = subprocess.run(["sh", "-c", f'"$@" {ending}', "sh", *RUN, script, "a b"], capture_output=True)
        assert (done.returncode, done.stdout) == (0, b"a b\n")


@posix
def test_other_open_files_pass_through():
    reading, writing = os.pipe()
    run_python(f"import os; os.write({writing}, b'here')", pass_fds=[writing])
    assert os.read(reading, 4) == b"here"


STATE = [  # of a command that changes none of it
    ["env"],
    ["grep", "-E", "^(SigBlk|SigIgn|Umask)", "/proc/self/status"],
    ["cat", "/proc/self/limits"],
    ["ls", "/proc/self/fd"],
]


def state(starter, prefix, variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("LC_", "LANG"))}
    outputs = (subprocess.check_output([*starter, *prefix, *probe], env=environment | variables) for probe in STATE)
    return sorted(
        line for each in outputs for line in each.splitlines() if not line.startswith((b"VOXBOOST_RUN", b"PYTHONPATH="))
    )


@linux
@pytest.mark.parametrize(
    "variables",
    [{}, {"LANG": "C"}, {"LC_CTYPE": "POSIX"}, {"LC_CTYPE": ""}, {"LC_CTYPE": "C.UTF-8"}, {"ODD": "\udcff=\n"}],
    ids=ascii,
)
def test_the_command_gets_the_environment_that_it_would_have_had(variables):
    assert state([], RUN, variables) == state([], [], variables)


@posix
@pytest.mark.parametrize(("variables", "expected"), [({"LANG": "C"}, "None"), ({"LC_CTYPE": "C.UTF-8"}, "C.UTF-8")])
def test_pythons_own_locale_is_told_apart_without_a_record_of_the_environment(variables, expected, tmp_path):
    code = f"""from voxboost.launch import inheritance
inheritance._PROCESSES = inheritance.Path({str(tmp_path)!r})
print(inheritance.environment().get("LC_CTYPE"))"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("LC_", "LANG"))}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment | variables, text=True) == expected + "\n"
    )


def starter(setup):
    code = f"""import os, sys
from signal import *
signal(SIGPIPE, SIG_DFL); signal(SIGXFSZ, SIG_DFL); {setup}; os.execvp(sys.argv[1], sys.argv[1:])"""
    return [sys.executable, "-c", code]


@linux
@pytest.mark.parametrize(
    "start",
    [
        ["sh", "-c", '"$@"; :', "sh"],
        ["sh", "-c", 'trap "" PIPE; "$@"; :', "sh"],
        ["sh", "-c", 'trap "" XFSZ HUP INT; umask 027; ulimit -n 99; "$@"; :', "sh"],
        starter("signal(SIGCHLD, SIG_IGN); pthread_sigmask(SIG_BLOCK, [SIGTERM, SIGWINCH])"),
    ],
    ids=["plain", "PIPE", "others", "CHLD and a mask"],
)
def test_the_command_gets_the_signals_and_limits_that_it_would_have_had(start):
    assert state(start, RUN, {}) == state(start, [], {})


@posix
def test_the_exit_status_survives_an_ignored_sigchld():
    assert subprocess.run([*starter("signal(SIGCHLD, SIG_IGN)"), *RUN, "sh", "-c", "exit 37"]).returncode == 37


@posix
def test_a_signal_that_was_blocked_at_the_start_still_reaches_the_command():
    code = "import signal; print('ready'); raise SystemExit(signal.sigwait([signal.SIGTERM]))"
    process = waiting(code, starter("pthread_sigmask(SIG_BLOCK, [SIGTERM])"))
    process.terminate()
    assert process.wait(60) == signal.SIGTERM


def waiting(code, start=()):
    process = subprocess.Popen(
        [*start, *RUN, sys.executable, "-uc", code],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    assert process.stdout.readline() == b"ready\n"
    while len(psutil.Process(process.pid).children()) < 2:
        time.sleep(0.01)
    return process


@posix
@pytest.mark.parametrize("sender", ["killpg", "kill"])  # the first is what Ctrl-C does
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_arrives_once(sender, name):
    process = waiting(f"""import signal, time
seen = []
signal.signal(signal.{name}, lambda *_: seen.append(1))
print("ready")
while not seen: time.sleep(0.01)
time.sleep(0.5)
raise SystemExit(10 + len(seen))""")
    getattr(os, sender)(process.pid, getattr(signal, name))
    assert process.wait(60) == 11


@posix
def test_ctrl_c_ends_the_run_as_it_ends_the_command():
    process = waiting("import time; print('ready'); time.sleep(60)")
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=60)[1].decode()
    assert process.returncode == -signal.SIGINT and errors.count("KeyboardInterrupt") == 1
    assert errors.splitlines()[-1].startswith("voxboost: accelerated nothing")


@posix
def test_killing_the_run_kills_the_command():
    process = waiting("import time; print('ready'); time.sleep(600)")
    process.kill()
    assert process.communicate(timeout=60)[0] == b""  # its output ends only once nothing holds it open


def test_an_existing_sitecustomize_still_runs_and_little_else_is_loaded(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.MARK = MARK = 1")
    code = "import sys; print(*sys.path); print(*sys.modules); print(sys.MARK, __import__('sitecustomize').MARK)"
    environment = {"PYTHONPATH": str(tmp_path)}
    ours = run_python(code, env=environment).stdout.splitlines()
    plain = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, **environment}, text=True)
    theirs = plain.splitlines()
    assert [ours[0], ours[2]] == [theirs[0], "1 1"]
    extra = set(ours[1].split()) - set(theirs[1].split())
    assert "voxboost.launch.child" in extra and all(name.startswith(("voxboost", "__future__")) for name in extra)


@posix
@pytest.mark.parametrize("start", ['"$0"', 'PYTHONPATH=/elsewhere "$0"', '"$0" -I'])
def test_a_shells_children_are_reached(start):
    assert run("sh", "-c", f'{start} -c "$1"', sys.executable, IS_ON).stdout == b"True\n"


@posix
def test_forked_spawned_and_shell_children_are_accelerated_and_reported(tmp_path):
    (tmp_path / "tool.py").write_text(f"""{NETWORK}
if __name__ == "__main__":
    import multiprocessing, os, sys
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:  # which kills its worker at the end
            pool.apply(call, [method.title()])
    os.system(sys.executable + " -c 'import tool; tool.call(\\"Shell\\")'")
""")
    done = run("--report", "the report.json", sys.executable, "tool.py", cwd=tmp_path, text=True)
    assert (done.returncode, done.stderr) == (0, "voxboost: accelerated Fork, Shell, Spawn.\n")
    totals = json.loads((tmp_path / "the report.json").read_text())["totals"]
    assert [(row["runs_on"], row["calls"]) for row in totals if row["operator"] == "convolution"] == [("voxboost", 3)]


def test_options_reach_the_command_and_the_report_is_a_table(tmp_path):
    code = """import torch
x = torch.zeros(1, 32, 24, 24, 24); x[:, :, 7, 7, 7] = 100
print(int(torch.nn.Conv3d(32, 32, 3, bias=False)(x).count_nonzero()))"""
    done = run_python(code, "--no-winograd", "--report", tmp_path / "report")
    assert int(done.stdout) == 32 * 27 and "accelerated Conv3d" in done.stderr
    assert ["convolution", "voxboost", "1"] in [
        line.split()[:3] for line in (tmp_path / "report").read_text().splitlines()
    ]


@pytest.mark.parametrize(
    "call, reason",
    [
        ("nn.Linear(1, 1)(ones(1, 1)); assert 'voxboost.ops' not in sys.modules", "No model with convolutions"),
        (
            "nn.Conv3d(16, 16, 3).double()(ones(1, 16, 20, 20, 20).double())",
            "Conv3d is too small to gain, or has a dtype",
        ),
    ],
)
def test_it_says_why_nothing_was_accelerated(call, reason):
    errors = run_python(f"import sys; from torch import nn, ones; {call}").stderr
    assert errors.startswith(f"voxboost: accelerated nothing. {reason}")


@posix
def test_a_python_without_voxboost_runs_stock_and_is_named_once(tmp_path):
    venv.create(tmp_path / "other")
    (tmp_path / "torch.py").write_text("print('stock')")
    done = run(
        "sh",
        "-c",
        '"$0" -c pass; "$0" -c "import torch"; "$0" -c "import torch"',
        "other/bin/python",
        cwd=tmp_path,
        text=True,
    )
    first, closing = done.stderr.splitlines()
    assert done.stdout.split() == ["stock"] * 2 and "is not installed for" in first and "other/bin/python" in first
    assert closing.startswith("voxboost: accelerated nothing. It is not installed")


def test_a_hook_that_does_not_fit_is_named_once(tmp_path):
    (folder := tmp_path / "nnunetv2" / "inference").mkdir(parents=True)
    (folder.parent / "__init__.py").touch()
    (folder / "predict_from_raw_data.py").write_text("class nnUNetPredictor:\n    def __init__(self): print('made')")
    use = "from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor; nnUNetPredictor()"
    done = run_python(f"{use}; import subprocess, sys; subprocess.run([sys.executable, '-c', {use!r}])", cwd=tmp_path)
    first, closing = done.stderr.splitlines()
    assert done.stdout.split() == ["made"] * 2 and "does not fit this version" in first and "nothing" in closing


def test_help_and_run_import_no_torch():
    for arguments in (["--help"], ["--version"], ["run", "--help"], ["run", sys.executable, "-c", "pass"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *RUN[1:3], *arguments], capture_output=True, text=True
        )
        assert done.returncode == 0 and "voxboost.cli" in done.stderr and "| torch" not in done.stderr
