"""Uses the library and the users' commands. .ci/light-client runs this where only gpuslice-client is installed."""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import walk_packages

from gpuslice import AsyncClient, Client, Error

EXAMPLES = Path(sys.argv[1])
ABSENT = ("gpuslice_placer", "numpy", "highspy", "sqlalchemy", "psycopg", "amqtt", "aiomqtt", "cryptography")


def gpuslice(*words: object, code: int = 0) -> str:
    command = [str(Path(sys.executable).with_name("gpuslice")), *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == code, done
    return done.stdout + done.stderr


def wait_for_the_host() -> None:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(Error), Client() as client:
            if client.capacity(memory="1GiB").slots:
                return
        time.sleep(0.2)
    sys.exit("the cluster did not start")


def check_imports() -> None:
    assert not [name for name in ABSENT if find_spec(name)]
    for package in ("gpuslice_cli", "gpuslice_launcher"):
        for module in walk_packages(import_module(package).__path__, f"{package}."):
            import_module(module.name)


def check_library() -> None:
    with Client() as client:
        with client.hold(name="held", roles={"worker": {"memory": "1GiB"}}, tags={"team": "a"}) as grant:
            assert (grant.state, grant.slots[0].role, grant.tags) == ("active", "worker", {"team": "a"})
        assert client.get("held").state == "released"
        spec = {"name": "chat", "replica": {"memory": "1GiB"}, "command": ["serve"], "scaling": {"min": 0}}
        assert client.apply_service(spec).spec["replica"] == {"memory": "1024MiB"}


async def check_async_library() -> None:
    async with AsyncClient() as client, client.hold(mig_profile="1g.5gb") as grant:
        assert grant.slots[0].devices[0].isolation == "mig"


def check_commands() -> None:
    assert (
        gpuslice("run", "--memory", "2GiB", "--", "sh", "-c", "echo $GPUSLICE_MEMORY_MIB; exit 7", code=7) == "2048\n"
    )
    gpuslice("run", "--detach", "--name", "job", "--memory", "1GiB", "--", "echo", "from the job")
    gpuslice("wait", "job")
    assert "from the job" in gpuslice("logs", "job")
    # In place of ssh, a shell starts the light client as the far side.
    os.environ["GPUSLICE_SSH"] = """sh -c 'exec sh -c "$4"' ssh"""
    os.environ["GPUSLICE_REMOTE"] = f"{sys.executable} -m gpuslice"
    gpuslice("run", "--via", "a", "--name", "far", "--memory", "1GiB", "--each", "from afar", "--", "echo")
    assert "from afar" in gpuslice("logs", "--via", "a", "--follow", "far")
    gpuslice("acquire", "--dry-run", "-f", EXAMPLES / "notebook.yaml")
    assert "A100" in gpuslice("status")
    assert "memory" in json.loads(gpuslice("schema", "request"))["properties"]
    assert "pip install ." in gpuslice("up", code=1)


wait_for_the_host()
check_imports()
check_library()
asyncio.run(check_async_library())
check_commands()
print("gpuslice-client works on its oldest dependencies")
