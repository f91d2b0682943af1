"""Keys that a program prints, for endpoints with an `api_key_command`."""

import asyncio
import os
import re
import shutil
import signal
import sys
from contextlib import suppress
from copy import copy
from subprocess import DEVNULL, PIPE
from time import monotonic

from forge.core.errors import CallError, ErrorCode
from forge.core.settings import Endpoint, KeyCommand
from forge.core.text import keep_secret, one_line, scrubbed

_MOST_SECONDS = 60
_MOST_BYTES = 65536
_REST_SECONDS = 30
"""How long a failure, or a new key that was refused too, stands before the program is run again."""
_KEY = re.compile(r"[\x21-\x7e]+")
_PLAIN_WORD = re.compile(r"\W{0,3}(?:[A-Za-z][a-z'-]{0,19}|[A-Z]{1,8}|\d{1,3})?\W{0,3}")
_NAMED_SECRET = re.compile(r"((?:key|token|secret|pass\w*)\W{0,2}\s*[:=]\s*|bearer\s+)\S+", re.IGNORECASE)


class CommandKey:
    """One endpoint's key. Its program runs once, however many requests wait."""

    def __init__(self, endpoint: Endpoint, command: KeyCommand) -> None:
        self._command = command
        self._label = f"the api_key_command of endpoint '{endpoint.id}' ({command.arguments[0]})"
        self._seconds = min(endpoint.timeout.total, _MOST_SECONDS)
        self._run: asyncio.Task[str | CallError] | None = None
        self._stands_until = 0.0

    async def current(self) -> str:
        """Raises CallError (AUTH) if the program fails."""
        run = self._run
        has_failed = run is not None and run.done() and isinstance(run.result(), CallError)
        if run is None or (has_failed and monotonic() >= self._stands_until):
            run = self._run = asyncio.create_task(self._fetch(is_renewal=False))
        key = await asyncio.shield(run)
        if isinstance(key, CallError):
            raise copy(key)
        return key

    async def renewed(self, refused: str) -> str:
        """The key to try after a 401. It may be the same one."""
        run = self._run
        if run and run.done() and run.result() == refused and monotonic() >= self._stands_until:
            self._run = asyncio.create_task(self._fetch(is_renewal=True))
        return await self.current()

    def accepted(self, key: str) -> None:
        """A later 401 then means that it has expired."""
        if self._stands_until and self._run and self._run.done() and self._run.result() == key:
            self._stands_until = 0

    async def aclose(self) -> None:
        if self._run is not None:
            self._run.cancel()
            await asyncio.gather(self._run, return_exceptions=True)

    async def _fetch(self, *, is_renewal: bool) -> str | CallError:
        try:
            key = await _printed_key(self._command, self._seconds)
        except _Failed as failure:
            self._stands_until = monotonic() + _REST_SECONDS
            return CallError(ErrorCode.AUTH, f"{self._label} {failure}")
        self._command.note(key)
        keep_secret(self._command.secrets)
        self._stands_until = monotonic() + _REST_SECONDS if is_renewal else 0
        return key


class _Failed(Exception):
    pass


async def _printed_key(command: KeyCommand, seconds: float) -> str:
    program, *arguments = command.arguments
    if not os.path.dirname(program):  # On Windows, `az` is `az.cmd`.
        program = shutil.which(program, path=command.variables.get("PATH")) or program
    try:
        process = await asyncio.create_subprocess_exec(
            program,
            *arguments,
            cwd=command.folder,
            env=command.variables,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise _Failed(f"could not be started: {getattr(error, 'strerror', None) or error}") from None
    try:
        async with asyncio.timeout(seconds):
            printed, said = await asyncio.gather(_start_of(process.stdout), _start_of(process.stderr))
            status = await process.wait()
    except BaseException as error:
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)
        with suppress(TimeoutError):  # A daemon that it started may hold the pipes open.
            await asyncio.wait_for(process.communicate(), 1)
        if isinstance(error, TimeoutError):
            raise _Failed(f"did not finish in {seconds:g} s") from None
        raise
    if status:
        cause = _without_secrets(said, printed)
        raise _Failed(f"exited with {status}{': ' if cause else ''}{cause}")
    if not printed:
        raise _Failed("printed nothing")
    if not _KEY.fullmatch(printed) or len(printed) >= _MOST_BYTES:
        raise _Failed("must print the key alone, on one line with no spaces")
    return printed


async def _start_of(stream: asyncio.StreamReader | None) -> str:
    assert stream is not None
    kept = b""
    while data := await stream.read(_MOST_BYTES):
        kept += data[: _MOST_BYTES - len(kept)]
    return kept.decode("utf-8-sig", errors="replace").strip()


def _without_secrets(said: str, printed: str) -> str:
    """Nobody has told forge what is secret in a program's complaint, so only plain words are shown."""
    words = _NAMED_SECRET.sub(r"\1***", scrubbed(said, [printed] if printed else [])).split()
    return one_line(" ".join(word if _PLAIN_WORD.fullmatch(word) else "***" for word in words), 300)
