"""`gpuslice run` in the foreground."""

import fcntl
import os
import pty
import signal
import subprocess
import sys
import termios
import time

import pytest

from gpuslice_shared.base import procs
from testkit.cluster import GPUSLICE
from testkit.waiting import until

RUN = ["run", "--memory", "1GiB"]


@pytest.mark.parametrize(("script", "code"), [("exit 0", 0), ("exit 7", 7), ("kill -9 $$", 137)])
def test_it_exits_as_the_command_did_and_releases(cluster, script, code):
    assert cluster.cli(*RUN, "--", "sh", "-c", script, code=code).stderr == ""
    assert cluster.client.grants() == []


def test_arguments_input_and_environment_arrive_exactly(cluster):
    script = 'cat; printf "%s|" "$@" $GPUSLICE_MEMORY_MIB $GPUSLICE_MEMORY_FRACTION; yes | head -c0'
    done = cluster.cli(*RUN, "--host", "small", "sh", "-c", script, "sh", "a b", "--gpus", "", "$x", input="in:")
    assert (done.stdout, done.stderr) == ("in:a b|--gpus||$x|1024|0.1|", "")


def test_what_cannot_run_says_why(cluster):
    assert "not found" in cluster.cli(*RUN, "--", "no-such-program", code=127).stderr
    assert "unmatched" in cluster.cli("run", "--memory", "1TiB", "--", "true", code=3).stderr
    assert "hosts:" in cluster.cli(*RUN, "--host", "far-away", "--", "true", code=2).stderr
    cluster.client.acquire(name="taken", memory="2GiB")
    assert "live grant" in cluster.cli(*RUN, "--name", "taken", "--", "true", code=2).stderr
    cluster.client.acquire(name="theirs", memory="1GiB", user="somebody-else")
    assert "somebody-else's" in cluster.cli("exec", "theirs", "--", "true", code=1).stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_signals_are_passed_on(cluster, number):
    script = f"import signal, sys; signal.signal({number}, lambda *_: sys.exit(42)); print(flush=True); signal.pause()"
    run = cluster.spawn(*GPUSLICE, *RUN, "--", sys.executable, "-c", script)
    run.stdout.readline()
    run.send_signal(number)
    assert run.wait(30) == 42


def test_under_nohup_neither_run_nor_its_command_takes_notice_of_a_hangup(cluster):
    command = "sh", "-c", "echo $$; read line; exit 5"
    run = cluster.spawn("nohup", *GPUSLICE, *RUN, "--", *command, stdin=subprocess.PIPE)
    for pid in (int(run.stdout.readline()), run.pid):
        os.kill(pid, signal.SIGHUP)
    run.communicate("\n", timeout=30)
    assert run.returncode == 5


def test_the_command_has_the_terminal_and_gets_ctrl_c_once(cluster):
    script = (
        "import signal, time; got = []; signal.signal(2, lambda *_: got.append(1))\n"
        "print('read', input(), flush=True)\nwhile not got: time.sleep(0.01)\ntime.sleep(0.5); exit(len(got))"
    )
    leader, follower = pty.openpty()
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), follower)
    terminal |= {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    run = cluster.spawn(*GPUSLICE, *RUN, "--", sys.executable, "-c", script, **terminal)
    os.close(follower)
    with os.fdopen(leader, "r+b", buffering=0) as keyboard:
        keyboard.write(b"hello\n")
        until(lambda: b"read hello" in keyboard.readline())
        keyboard.write(b"\x03")
        assert run.wait(30) == 1


def test_an_interrupted_wait_is_withdrawn(cluster):
    cluster.client.acquire(name="a", hosts=["small"])
    for command in ([*RUN, "--host", "small", "--", "true"], ["acquire", "--host", "small", "--wait"]):
        waiter = cluster.spawn(*GPUSLICE, *command)
        assert "waits" in waiter.stderr.readline()
        waiter.terminate()
        assert waiter.wait(30) > 128
        assert [grant.name for grant in cluster.client.grants()] == ["a"]


def test_what_the_command_leaves_behind_is_ended(cluster):
    left = cluster.cli(*RUN, "--", "sh", "-c", "setsid sleep 600 >/dev/null 2>&1 & echo $!").stdout
    assert procs.find(int(left)) is None


def test_a_time_limit_ends_the_command_and_says_so(cluster):
    assert "time limit" in cluster.cli(*RUN, "--time-limit", "2s", "--", "sleep", "600", code=143).stderr


def test_a_suspended_run_keeps_its_slot_and_a_killed_one_loses_it(cluster):
    run = cluster.spawn(*GPUSLICE, *RUN, "--name", "a", "--ttl", "4s", "--", "sh", "-c", "echo $$; exec sleep 600")
    child = procs.find(int(run.stdout.readline()))
    run.send_signal(signal.SIGSTOP)
    with pytest.raises(subprocess.TimeoutExpired):
        run.wait(5)
    assert cluster.client.get("a").state == "active"
    run.kill()
    until(lambda: cluster.client.get("a").state == "expired")
    assert not child.alive()


def test_a_file_can_turn_waiting_off_and_may_be_a_pipe(cluster):
    cluster.client.acquire(hosts=["small"])
    cluster.cli("run", "-f", "/dev/stdin", "--", "true", input="wait: false\nmodels: t4, p100", code=3)
    assert "/dev/stdin:1: memory" in cluster.cli("acquire", "-f", "/dev/stdin", input="memory: 4", code=2).stderr


def test_a_placer_that_was_stopped_expires_nothing(cluster):
    run = cluster.spawn(*GPUSLICE, *RUN, "--ttl", "3s", "--", "sh", "-c", "echo; sleep 6")
    run.stdout.readline()
    os.kill(cluster.pid("placer"), signal.SIGSTOP)
    time.sleep(4)
    os.kill(cluster.pid("placer"), signal.SIGCONT)
    assert run.wait(30) == 0
