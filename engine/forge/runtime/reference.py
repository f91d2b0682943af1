"""`hf:owner/repo[/file.gguf]`, and which of a repository's files it means."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote

from msgspec import Struct

from forge.core.errors import Problem, UsageError, suggest
from forge.runtime.faults import unusable

REFERENCE_HINT = "Write hf:owner/repo, or hf:owner/repo/file.gguf for one file of it."
_NAME = r"\w(?:[\w.-]*\w)?"
_PATH_PART = r"[^./\\:?#][^/\\:?#]*"
_REFERENCE = re.compile(rf"hf:({_NAME}/{_NAME})(?:/((?:{_PATH_PART}/)*{_PATH_PART}\.gguf))?", re.ASCII)
_SPLIT_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_QUANTISATIONS = (
    *("Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_K", "IQ4_XS", "IQ4_NL", "Q4_0", "MXFP4"),
    *("Q5_K_M", "Q5_K_S", "Q5_0", "Q6_K", "Q8_0", "Q3_K_L", "Q3_K_M", "F16", "FP16", "BF16", "F32"),
)
_PROJECTOR_TYPES = ("F16", "BF16", "Q8_0", "F32")


class HubReference(Struct, frozen=True):
    repo: str
    file: str | None


def hub_reference(model: str) -> HubReference | None:
    """The repository and file that `model` names, or None if it is a local path."""
    if not model.startswith("hf:"):
        return None
    if match := _REFERENCE.fullmatch(model):
        return HubReference(match[1], match[2])
    raise UsageError(Problem(f"'{model}' is not a Hugging Face reference", hint=REFERENCE_HINT))


def note_name(reference: HubReference, suffix: str) -> str:
    """The name of a file about the reference, in its repository's folder."""
    return quote(reference.file or "default", safe="") + suffix


def named_by(note: Path, suffix: str) -> str:
    """The reference that such a file is about, given its path inside the models folder."""
    repo, file = note.parent.as_posix(), unquote(note.name.removesuffix(suffix))
    return f"hf:{repo}" if file == "default" else f"hf:{repo}/{file}"


def parts_of(file: str) -> list[str]:
    """Every part of a split GGUF in order, given any of them. A whole file is its only part."""
    match = _SPLIT_PART.fullmatch(file)
    if not match or not int(match[2]):
        return [file]
    return [f"{match[1]}-{number:05}-of-{match[2]}.gguf" for number in range(1, int(match[2]) + 1)]


def is_model_file(file: str) -> bool:
    return file.endswith(".gguf") and not _mentions(file, "mmproj", "imatrix.gguf")


def whole_models(files: Iterable[str]) -> list[str]:
    """The models among `files`, a split one by its first part."""
    return sorted({parts_of(file)[0] for file in files if is_model_file(file)})


def choose_model(reference: HubReference, listing: Sequence[str]) -> str | None:
    """The GGUF to load (its first part, if split), or None if the repository has none."""
    models = list(filter(is_model_file, listing))
    if reference.file and reference.file not in models:
        hint = suggest(reference.file, models, "GGUF models")
        raise unusable(f"{reference.repo} has no model file '{reference.file}'. {hint}")
    chosen = reference.file or _best(models, _QUANTISATIONS)
    return chosen and parts_of(chosen)[0]


def choose_projector(listing: Sequence[str]) -> str | None:
    """The file that lets a vision model read images."""
    projectors = [file for file in listing if file.endswith(".gguf") and _mentions(file, "mmproj")]
    return _best(projectors, _PROJECTOR_TYPES)


def files_to_fetch(model: str, listing: Sequence[str]) -> list[str]:
    return list(filter(None, [*parts_of(model), choose_projector(listing)]))


def _mentions(file: str, *words: str) -> bool:
    return any(word in PurePosixPath(file).name.lower() for word in words)


def _best(files: Sequence[str], preferred: Sequence[str]) -> str | None:
    def rank(file: str) -> tuple[int, int, str]:
        places = (
            place
            for place, label in enumerate(preferred)
            if re.search(rf"(?<![A-Z0-9]){label}(?![A-Z0-9_])", file.upper())
        )
        return next(places, len(preferred)), len(file), file

    return min(files, key=rank, default=None)
