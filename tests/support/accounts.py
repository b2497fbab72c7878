"""Unix users and groups that exist only in a mount namespace, so that the machine's own accounts stay as they are."""

import os
import pwd
import shlex
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from testkit.paths import REPOSITORY

FIRST_ID = 61_000


class Accounts:
    """A namespace with some users, whose homes lie in a folder."""

    def __init__(self, holder, folder):
        self._holder, self.folder = holder, folder

    def as_root(self, *command):
        assert self._holder.poll() is None  # or the number might by now be another process's
        return ["nsenter", "--mount", "--target", str(self._holder.pid), f"--wd={self.folder}", *map(str, command)]

    def as_user(self, user, *command):
        """With the user's groups, in their home folder."""
        home = self.folder / "home" / user
        identity = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
        return self.as_root(*identity, "env", f"--chdir={home}", f"HOME={home}", f"USER={user}", *command)


def _reachable(paths, staging):
    """Return the commands that let every user reach the paths, which may lie in a folder such as /root.

    Such a folder is covered by an empty one, into which only these paths are mounted.
    """
    hidden = {}
    for path in sorted({Path(each).resolve() for each in paths}):
        closed = [parent for parent in path.parents if not parent.stat().st_mode & stat.S_IXOTH]
        if closed and not any(path.is_relative_to(other) for other in hidden):
            hidden[path] = closed[-1]
    kept = {path: staging / str(number) for number, path in enumerate(hidden)}
    commands = []
    for path, place in kept.items():
        commands += [["mkdir", place], ["mount", "--rbind", path, place]]
    commands += [["mount", "-t", "tmpfs", "-o", "mode=755", "none", closed] for closed in set(hidden.values())]
    for path, place in kept.items():
        commands += [["mkdir", "-p", path], ["mount", "--rbind", place, path]]
    return commands


@contextmanager
def accounts(folder, **groups_by_user):
    """Yield a namespace in which each user has a group of their own, and the further groups that are given."""
    assert not any(FIRST_ID <= each.pw_uid < FIRST_ID + 100 for each in pwd.getpwall())
    folder.chmod(0o755)
    shared_groups = sorted({group for groups in groups_by_user.values() for group in groups})
    ids = {name: number for number, name in enumerate([*groups_by_user, *shared_groups], FIRST_ID)}
    lines = {"passwd": ["root:x:0:0::/root:/bin/sh"], "group": ["root:x:0:"]}
    for user in groups_by_user:
        (home := folder / "home" / user).mkdir(0o700, parents=True)
        home.parent.chmod(0o755)
        os.chown(home, ids[user], ids[user])
        lines["passwd"].append(f"{user}:x:{ids[user]}:{ids[user]}::{home}:/bin/sh")
    for name, number in ids.items():
        members = ",".join(user for user, groups in groups_by_user.items() if name in groups)
        lines["group"].append(f"{name}:x:{number}:{members}")
    commands = []
    for name, content in lines.items():
        (folder / name).write_text("\n".join(content) + "\n")
        (folder / name).chmod(0o644)
        commands.append(["mount", "--bind", folder / name, f"/etc/{name}"])
    staging = Path("/dev/shm")  # No clone lies here, and the namespace gets an empty one of its own.
    commands.append(["mount", "-t", "tmpfs", "none", staging])
    commands += _reachable([folder, REPOSITORY, sys.prefix, sys.base_prefix], staging)
    script = "\n".join(["umask 022", *(shlex.join(map(str, each)) for each in commands), "echo ready", "exec cat"])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--mount", "sh", "-ec", script], text=True, **pipes) as holder:
        assert holder.stdout.readline() == "ready\n"
        yield Accounts(holder, folder)
