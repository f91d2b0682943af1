"""Downloads that have begun and not ended, as the models folder shows them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec import Struct

from forge.core.errors import UsageError
from forge.runtime.reference import HubReference, hub_reference, is_model_file, named_by, parts_of

PLAN_SUFFIX = ".download.json"
LOCK_FILE = ".lock"
_PART = re.compile(r"(.+)\.[0-9a-f]{12}\.incomplete")


class DownloadPlan(Struct, frozen=True):
    """Written before the first large file is fetched, and deleted once the receipt is there."""

    sizes: dict[str, int]
    """By path inside the repository's folder."""


class Unfinished(Struct):
    reference: str
    """Pulling this resumes it."""
    files: dict[Path, int] = {}
    """What has arrived, with its sizes."""
    total_bytes: int | None = None
    plan: Path | None = None

    @property
    def done_bytes(self) -> int:
        return sum(self.files.values())


def find_unfinished(folder: Path, sizes: Mapping[Path, int]) -> list[Unfinished]:
    """`sizes` has each file under `folder`. Nothing outside it can be in the result."""
    parts = {path: path.with_name(named[1]) for path in sizes if (named := _PART.fullmatch(path.name))}
    found: dict[str, Unfinished] = {}
    for path in sorted(path for path in sizes if path.name.endswith(PLAN_SUFFIX)):
        with suppress(OSError, msgspec.DecodeError):
            plan = msgspec.json.decode(path.read_bytes(), type=DownloadPlan)
            wanted = {path.parent / file for file in plan.sizes}
            files = {file: size for file, size in sizes.items() if parts.get(file, file) in wanted}
            reference = named_by(path.relative_to(folder), PLAN_SUFFIX)
            found[reference] = Unfinished(reference, files, sum(plan.sizes.values()), path)
    planned = {file for each in found.values() for file in each.files}
    for part in sorted(parts.keys() - planned):
        reference = _reference_to(parts[part].relative_to(folder))
        found.setdefault(reference, Unfinished(reference)).files[part] = sizes[part]
    return [each for each in found.values() if _parsed(each.reference)]


def _reference_to(file: Path) -> str:
    """For a part with no plan. A projector, or a file to convert, is fetched for the whole repository."""
    name = file.as_posix()
    return f"hf:{parts_of(name)[0] if is_model_file(name) else '/'.join(file.parts[:2])}"


def _parsed(reference: str) -> HubReference | None:
    with suppress(UsageError):
        return hub_reference(reference)
    return None


@contextmanager
def no_download_into(folder: Path, reference: str) -> Iterator[None]:
    """Holds the lock that a download takes, in this process or another."""
    parsed = _parsed(reference)
    if parsed is None or not find_spec("filelock"):
        yield
        return
    from filelock import FileLock, Timeout

    try:
        with FileLock(folder / parsed.repo / LOCK_FILE, blocking=False):
            yield
    except Timeout:
        raise UsageError(f"{parsed.repo} is being downloaded; wait for that, or cancel it first") from None
