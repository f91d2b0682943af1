"""A script that runs a command for no longer than forge runs, however forge ends."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

GROUP = "--group"


def supervise(command: list[str]) -> int:
    """Until standard input closes. forge holds the other end of that pipe."""
    child = _start(command, subprocess.DEVNULL)

    def kill_when_released() -> None:
        os.read(sys.stdin.fileno(), 1)
        child.kill()

    signal.signal(signal.SIGTERM, lambda *_: child.kill())
    threading.Thread(target=kill_when_released, daemon=True).start()
    status = child.wait()
    return status if status >= 0 else 128 - status


def supervise_group(parent: int, command: list[str]) -> None:
    """For a command that needs standard input itself. This script leads its process group, and ends it."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # It reaches the whole group, which has a moment to end.
    try:
        child = _start(command, None)
        os.close(0)
        os.close(1)
        while os.getppid() == parent and child.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(0.2)
        if status := child.returncode:
            ending = f"exit code {status}" if status > 0 else f"ended by signal {-status}"
            print(f"({ending})", file=sys.stderr, flush=True)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


def _start(command: list[str], stdin: int | None) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command, stdin=stdin, preexec_fn=_die_with_parent if sys.platform == "linux" else None
    )


def _die_with_parent() -> None:
    """Covers a SIGKILL that reaches this script as well as forge."""
    import ctypes

    pr_set_pdeathsig = 1
    ctypes.CDLL(None).prctl(pr_set_pdeathsig, signal.SIGKILL)


if __name__ == "__main__":
    if sys.argv[1] == GROUP:
        supervise_group(int(sys.argv[2]), sys.argv[3:])
    else:
        sys.exit(supervise(sys.argv[1:]))
