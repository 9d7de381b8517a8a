"""How `make test-gpu` reports: a line per check, within a time limit, and at the end what it had to skip."""

import faulthandler
import os
import subprocess
import sys
import time

import pytest
from support import ROOT, command_for, environment

from pj.runtime import devices

LONGEST_COMMAND = 300  # seconds; one that takes longer has hung
WINDING_DOWN = 75  # seconds, for the imports before the clock starts and for a command that is cut short to end
HANG = 50  # seconds past the deadline, within WINDING_DOWN
# NCCL refuses two ranks on one GPU. So each poses as a node of its own, and they talk over loopback.
AS_A_NODE = "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 NCCL_HOSTID=$RANK NCCL_NET=Socket GLOO_SOCKET_IFNAME=lo"

os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def pytest_addoption(parser):
    parser.addoption("--minutes", type=float, default=10, help="checks that don't fit in this time are not run")
    parser.addoption("--rehearse", action="store_true", help="try the checks' own code on a CPU, with small models")


def pytest_configure(config):
    config.pluginmanager.register(Checklist(config), "checklist")


class Checklist:
    def __init__(self, config):
        self.config, self.skipped, self.is_incomplete = config, [], False
        self.deadline = time.monotonic() + 60 * config.getoption("minutes") - WINDING_DOWN

    def write_line(self, line):
        self.config.pluginmanager.get_plugin("terminalreporter").write_line(line)

    def seconds_left(self):
        return self.deadline - time.monotonic()

    def out_of_time(self, how="not started"):
        self.is_incomplete = True
        pytest.skip(f"out of time, {how}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if not devices.gpu_count() and not self.config.getoption("rehearse"):
            self.write_line(f"FAILED  torch finds no GPU: {devices.why_no_gpu()}")
            self.skipped.append(f"all {len(session.items)} checks: they need a GPU")
            session.testsfailed = 1
            return True
        # A check that hangs in this process, on a kernel or a collective, ends it with a traceback.
        faulthandler.dump_traceback_later(max(self.seconds_left(), 0) + HANG, exit=True, file=os.dup(2))

    def pytest_sessionfinish(self, session):
        faulthandler.cancel_dump_traceback_later()
        if self.is_incomplete:  # what was cut short may have hung
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self):
        if self.seconds_left() < 0:
            self.out_of_time()

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report):
        return (report.outcome if report.when == "call" or not report.passed else ""), "", ""  # no dots

    def pytest_runtest_logreport(self, report):
        if report.when != "call" and report.passed:
            return
        name = report.nodeid.partition("::test_")[2].replace("_", " ")
        notes = "".join(f"; {key}: {value}" for key, value in report.user_properties)
        self.write_line(
            f"{'ok' if report.passed else report.outcome.upper():<7} {name} ({report.duration:.0f} s{notes})"
        )
        if report.skipped:
            self.skipped.append(f"{name}: {report.longrepr[2].removeprefix('Skipped: ')}")

    def pytest_unconfigure(self):
        if self.is_incomplete:
            self.write_line("INCOMPLETE: the time ran out. For the rest, use make test-gpu MINUTES=30")
        if self.config.getoption("rehearse"):
            self.write_line("this was a rehearsal, which says nothing about any GPU")
        self.write_line("\n  ".join(["skipped:", *self.skipped]) if self.skipped else "skipped: nothing")


@pytest.fixture
def run(request):
    """Like support.launch, but it keeps to the time limit, and returns all that the command printed."""
    checklist = request.config.pluginmanager.get_plugin("checklist")

    def run(*arguments, ranks=None, env=None, share_a_gpu=False):
        seconds = max(1, min(LONGEST_COMMAND, checklist.seconds_left()))
        wrapper = ["--no-python", "sh", "-c", f'{AS_A_NODE} exec "$@"', "sh", sys.executable] if share_a_gpu else []
        # By SIGTERM first, so that torchrun takes its ranks with it.
        time_limit = ["timeout", "--foreground", "--kill-after=35", str(seconds)]
        command = [*time_limit, *command_for(*wrapper, *arguments, ranks=ranks)]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run(command, cwd=ROOT, env=environment(**env or {}), **output)
        if result.returncode and checklist.seconds_left() < 0:
            checklist.out_of_time(f"{arguments[0]} was cut short after {seconds:.0f} s, at {result.stdout[-300:]!r}")
        if result.returncode:
            ending = f"hung for {seconds} seconds" if result.returncode == 124 else f"ended with {result.returncode}"
            pytest.fail(f"{arguments[0]} {ending}:\n{result.stdout[-6000:]}", pytrace=False)
        return result.stdout

    return run
