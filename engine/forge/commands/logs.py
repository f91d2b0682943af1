"""Standard error, as text or as JSON lines, with keys scrubbed by value."""

import json
import logging
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import asdict

from forge.core.text import ScrubbingHandler, loggable, printable_json

if TYPE_CHECKING:
    from forge.core.summary import Summary

log = logging.getLogger("forge")


class _Stderr(ScrubbingHandler):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._line(record, self.format(record), getattr(record, "data", {}))
        except Exception as error:
            # logging's own report of this would show the arguments unscrubbed.
            line = self._line(record, f"{record.msg} (cannot be logged in full: {error})", {})
        with suppress(OSError):
            # Looked up each time, because a progress bar stands in for it while it is shown.
            print(line, file=sys.stderr, flush=True)

    def _line(self, record: logging.LogRecord, message: str, data: Mapping[str, Any]) -> str:
        message = self.scrub(message)
        if not self.as_json:
            is_warning = record.levelno == logging.WARNING
            return loggable(f"warning: {' '.join(message.split())}" if is_warning else message)
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {"time": time, "level": record.levelname.lower(), "logger": record.name, "message": message}
        return printable_json(json.dumps(fields | self._plain(data) | fields))

    def _plain(self, value: Any) -> Any:
        """Scrubbed before it is encoded, since escaping could disguise a key."""
        match value:
            case Struct() if type(value).__repr__ is Struct.__repr__:  # Its own repr may leave secrets out.
                return self._plain(asdict(value))
            case Mapping():
                return {self.scrub(str(key)): self._plain(each) for key, each in value.items()}
            case list() | tuple():
                return [self._plain(each) for each in value]
            case float():
                return value if math.isfinite(value) else None
            case int() | None:
                return value
        return self.scrub(str(value))


@contextmanager
def logging_to_stderr(*, as_json: bool) -> Iterator[None]:
    """Libraries' logs and Python's warnings go the same way, so that they too are scrubbed."""
    handler, level, root = _Stderr(as_json), log.level, logging.getLogger()
    root.addHandler(handler)
    log.setLevel(logging.INFO)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        root.removeHandler(handler)
        log.setLevel(level)


def logs_as_json() -> bool:
    return any(isinstance(each, _Stderr) and each.as_json for each in logging.getLogger().handlers)


def log_error(message: str, exit_code: int, **fields: Any) -> None:
    log.error("%s", message, extra={"data": {"event": "error", "exit_code": exit_code, **fields}})


def log_summary(lines: Iterable[str], summary: Summary) -> None:
    figures = ("exit_code", "rows", "ok", "failed", "pending", "calls", "reused", "seconds", "output", "stop")
    data = {name: getattr(summary, name) for name in (*figures, "causes", "combinations")}
    usage = ("calls", "failed_calls", "input_tokens", "output_tokens", "usd")
    data["models"] = {
        model: {name: getattr(use, name) for name in usage} for model, use in summary.models.items()
    }
    log.info("%s", "\n".join(lines), extra={"data": {"event": "summary", **data}})
