"""CUDA's answers that NVIDIA's documents leave open: `python -m tests.support.cuda_experiments`.

It measures a context's memory, and tries the `cuCheckpointProcess*` calls on processes of its own. It prints the
results as JSON, and changes no setting. It uses the first GPU, and at most half of its free memory.
"""

import ctypes
import json
import multiprocessing
import os
import signal
import subprocess
import time
from contextlib import contextmanager

import psutil
import pynvml as nv

MIB = 2**20
STEPS = ("Lock", "Checkpoint", "Restore", "Unlock")
# The calls that bring a running process into each state, and those that bring it back.
WAYS = {
    "running": ((), ()),
    "locked": (("Lock",), ("Unlock",)),
    "checkpointed": (("Lock", "Checkpoint"), ("Restore", "Unlock")),
}
COPIES_MIB = (1024, 8192, 32768)
LOCK_TIMEOUT_MS = 500
# This process never initialises CUDA, so each forked child starts afresh.
FORK = multiprocessing.get_context("fork")


def real_libcuda():
    return ctypes.CDLL("libcuda.so.1")


class Child:
    """A process with a libcuda of its own, which runs this module's functions on request."""

    def __init__(self, load):
        self._pipe, other_end = FORK.Pipe()
        self.process = FORK.Process(target=self._serve, args=(load, other_end), daemon=True)
        self.process.start()
        self.pid = self.process.pid

    @staticmethod
    def _serve(load, pipe):
        cuda = load()
        while True:
            function, arguments = pipe.recv()
            pipe.send(function(cuda, *arguments))

    def ask(self, function, *arguments, seconds=120):
        """Return the function's result, or "hangs" if there is none in time."""
        self._pipe.send((function, arguments))
        return self.answer(seconds)

    def answer(self, seconds):
        return self._pipe.recv() if self._pipe.poll(seconds) else "hangs"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()


def initialise(cuda):
    return cuda.cuInit(0)


def make_context(cuda):
    context = ctypes.c_void_p()
    return cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context)


def allocate(cuda, size):
    return cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size))


def memory_info(cuda):
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return {"free": free.value, "total": total.value}


def state_of(cuda, pid):
    state = ctypes.c_int()
    code = cuda.cuCheckpointProcessGetState(pid, ctypes.byref(state))
    return {"error": code} if code else state.value


def step(cuda, name, pid):
    arguments = (ctypes.c_uint32 * 16)(LOCK_TIMEOUT_MS if name == "Lock" else 0)
    return getattr(cuda, f"cuCheckpointProcess{name}")(pid, ctypes.byref(arguments))


@contextmanager
def initialised(load):
    with Child(load) as child:
        assert child.ask(initialise) == 0
        yield child


@contextmanager
def workload(load, mib=64):
    with initialised(load) as child:
        assert child.ask(make_context) == child.ask(allocate, mib * MIB) == 0
        yield child


def gpu_memory():
    return nv.nvmlDeviceGetMemoryInfo(nv.nvmlDeviceGetHandleByIndex(0), version=nv.nvmlMemory_v2)


def listed_mib(pid):
    processes = nv.nvmlDeviceGetComputeRunningProcesses_v3(nv.nvmlDeviceGetHandleByIndex(0))
    return next((each.usedGpuMemory / MIB for each in processes if each.pid == pid), None)


def memory(load):
    """What NVML counts to a process and to the GPU, in MiB, after each of the process's first calls."""
    before = gpu_memory().used
    results = {}
    with Child(load) as child:
        calls = {"cuInit": (initialise,), "context": (make_context,), "1 byte": (allocate, 1)}
        for name, call in (calls | {"1 GiB more": (allocate, 1024 * MIB)}).items():
            assert child.ask(*call) == 0
            results[name] = {"process": listed_mib(child.pid), "gpu": (gpu_memory().used - before) / MIB}
        results["cuMemGetInfo"] = child.ask(memory_info)
    results["exit"] = {"process": listed_mib(child.pid), "gpu": (gpu_memory().used - before) / MIB}
    return results


def transitions(load):
    """The result of each call in each state, the state after it, and whether NVML then lists the process."""
    results = {}
    with initialised(load) as caller:
        for state, (way_in, _) in WAYS.items():
            for name in STEPS:
                with workload(load) as child:
                    assert not any(caller.ask(step, each, child.pid) for each in way_in)
                    results[f"{name} when {state}"] = {
                        "result": caller.ask(step, name, child.pid),
                        "state": caller.ask(state_of, child.pid),
                        "listed": listed_mib(child.pid) is not None,
                    }
    return results


def odd_targets(load):
    """The answers about a process that has no context, and to a caller that has not called cuInit."""

    def answers(pid):
        with initialised(load) as caller:
            state = caller.ask(state_of, pid, seconds=3)
        with initialised(load) as caller:
            return {"GetState": state, "Lock": caller.ask(step, "Lock", pid, seconds=3)}

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as plain:
        results = {"without CUDA": answers(plain.pid)}
    results["exited"] = answers(plain.pid)
    with initialised(load) as child:
        results["cuInit only"] = answers(child.pid)
    with workload(load) as child:
        os.kill(child.pid, signal.SIGSTOP)
        results["stopped"] = answers(child.pid)
    with workload(load) as child, Child(load) as caller:
        results["caller without cuInit"] = {name: caller.ask(step, name, child.pid) for name in STEPS}
    return results


def while_suspended(load):
    """What a suspended process's own calls do, and whether SIGTERM ends it."""
    results = {}
    with initialised(load) as caller:
        for state in ("locked", "checkpointed"):
            way_in, way_out = WAYS[state]
            with workload(load) as child:
                assert not any(caller.ask(step, each, child.pid) for each in way_in)
                seen = results[state] = {"allocation": child.ask(allocate, MIB, seconds=0.5)}
                assert not any(caller.ask(step, each, child.pid) for each in way_out)
                if seen["allocation"] == "hangs":
                    seen["allocation after the resume"] = child.answer(10)
                assert not any(caller.ask(step, each, child.pid) for each in way_in)
                child.process.terminate()
                child.process.join(10)
                seen["exit code at SIGTERM"] = child.process.exitcode
    return results


def copies(load):
    """The time of each call for workloads of several sizes, and the workload's host memory after it."""
    results = {}
    room_mib = min(gpu_memory().free, psutil.virtual_memory().available) // MIB // 2
    with initialised(load) as caller:
        for mib in (size for size in COPIES_MIB if size <= room_mib):
            with workload(load, mib) as child:
                process = psutil.Process(child.pid)
                seen = results[mib] = {"listed_mib": listed_mib(child.pid), "rss_mib": process.memory_info().rss // MIB}
                for name in STEPS:
                    began = time.perf_counter()
                    result = caller.ask(step, name, child.pid)
                    seen[name] = {
                        "result": result,
                        "seconds": round(time.perf_counter() - began, 3),
                        "gpu_used_mib": gpu_memory().used // MIB,
                        "rss_mib": process.memory_info().rss // MIB,
                        "host_available_mib": psutil.virtual_memory().available // MIB,
                    }
    return results


def main():
    nv.nvmlInit()
    os.environ["CUDA_VISIBLE_DEVICES"] = nv.nvmlDeviceGetUUID(nv.nvmlDeviceGetHandleByIndex(0))
    results = {"driver": nv.nvmlSystemGetDriverVersion()}
    can_suspend = hasattr(real_libcuda(), "cuCheckpointProcessGetState")
    failed = False
    for experiment in (memory, transitions, while_suspended, copies, odd_targets) if can_suspend else (memory,):
        try:
            results[experiment.__name__] = experiment(real_libcuda)
        except Exception as error:  # One surprise must not cost the other answers.
            results[experiment.__name__] = {"exception": repr(error)}
            failed = True
    print(json.dumps(results, indent=1))
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
