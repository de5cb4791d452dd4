"""shardloader run, as a real process."""

import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from tests.scenarios.running import (
    assert_all_end,
    environment,
    linux_only,
    posix_only,
    windows_only,
)

RUN = [sys.executable, "-m", "shardloader.cli.main", "run"]
# A stock batch lies in a shared segment.
SCRIPT = """
import sys, numpy, torch

def report(name):
    batch = next(iter(torch.utils.data.DataLoader(numpy.ones((2, 1 << 19)), 2, num_workers=1)))
    print(name, "stock" if batch.is_shared() else "ring", flush=True)

if __name__ == "__main__":
    report("script")
    if sys.argv[1:]:
        torch.multiprocessing.spawn(report)
    print("pyarrow" in sys.modules)
"""


def run(*command, prefix=(), **variables):
    options = {"env": environment(**variables), "capture_output": True, "text": True}
    return subprocess.run([*prefix, *RUN, *map(str, command)], timeout=200, **options)


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py"


def test_a_script_and_its_spawned_child_are_reached_and_one_line_says_so(script):
    done = run(sys.executable, script, "--spawn")
    assert done.stdout.split() == ["script", "ring", "0", "ring", "False"], done.stderr
    (line,) = done.stderr.splitlines()
    assert "is on" in line


@linux_only
def test_a_small_dev_shm_is_no_matter(script, tiny_shm):
    assert "ring" in run(sys.executable, script, prefix=tiny_shm).stdout


@linux_only
def test_a_datasets_tensors_that_do_not_fit_in_dev_shm_need_forked_workers(tiny_shm):
    def first_batch(method):
        options = f"num_workers=1, multiprocessing_context={method!r}"
        loader = f"torch.utils.data.DataLoader(torch.ones(2, 1 << 20), 2, {options})"
        code = f"import torch; print(int(next(iter({loader})).sum()))"
        return run(sys.executable, "-c", code, prefix=tiny_shm)

    errors = first_batch("spawn").stderr
    assert "own tensors through /dev/shm" in errors and 'multiprocessing_context="fork"' in errors
    assert first_batch("fork").stdout.split() == [str(2 << 20)]


@posix_only
@pytest.mark.skipif(
    not Path(sysconfig.get_path("purelib"), "shardloader.pth").exists(), reason="needs an install"
)
def test_a_shell_script_that_replaces_pythonpath_is_reached(script):
    assert "ring" in run("sh", "-c", f"PYTHONPATH=. {sys.executable} {script}").stdout


def test_a_python_without_torch_loads_nothing_but_the_users_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 7")
    code = "import sys, sitecustomize; print(sitecustomize.MARK, sys.path, sorted(sys.modules))"
    variables = {"PYTHONPATH": str(tmp_path)}
    plain = subprocess.check_output([sys.executable, "-c", code], env=environment(**variables))
    ours = run(sys.executable, "-c", code, **variables).stdout
    assert (
        ours.replace("'__future__', ", "").split()
        == plain.decode().replace("'__future__', ", "").split()
    )


def test_a_python_without_shardloader_says_so(tmp_path):
    (tmp_path / "torch.py").touch()
    code = "import sys; sys.modules['shardloader'] = None; import torch"
    done = run(sys.executable, "-c", code, PYTHONPATH=str(tmp_path))
    assert done.returncode == 0 and "Install shardloader for that Python" in done.stderr


def test_arguments_and_the_exit_code_are_the_commands():
    done = run(
        sys.executable, "-c", "import sys; print(*sys.argv[1:]); sys.exit(7)", "--help", "--"
    )
    assert (done.returncode, done.stdout.strip()) == (7, "--help --")


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGPIPE"])
def test_signals_are_the_commands(name):
    command = [*RUN, "sh", "-c", "echo $$; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as process:
        assert int(process.stdout.readline()) == process.pid
        os.kill(process.pid, getattr(signal, name))
        assert process.wait() == -getattr(signal, name)


@windows_only
def test_the_status_of_a_crash_is_the_commands():
    crash = "import ctypes; ctypes.windll.kernel32.ExitProcess(0xC0000005)"
    assert run(sys.executable, "-c", crash).returncode == 0xC0000005


def test_killing_it_ends_the_command():
    waits = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    command = [*RUN, sys.executable, "-c", waits]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as process:
        python = psutil.Process(int(process.stdout.readline()))
        process.kill()
    assert_all_end([python])


def test_a_command_that_cannot_run_says_what_to_type(script):
    done = run(script)
    assert done.returncode == 126 and f"shardloader run python {script}" in done.stderr
    assert run("no-such-program").returncode == 127
