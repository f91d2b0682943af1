"""What can be found wrong with a `runtime:` before anything is downloaded or started."""

from importlib.util import find_spec
from pathlib import Path

from forge.core.errors import Problem, UsageError, missing_extra
from forge.core.settings import RuntimeSpec
from forge.runtime.launch import installed_server
from forge.runtime.library import find_model
from forge.runtime.reference import REFERENCE_HINT, hub_reference, parts_of

_DOWNLOAD_LIBRARIES = ("huggingface_hub", "filelock", "gguf", "safetensors", "ml_dtypes", "numpy")


def check_runtime(spec: RuntimeSpec) -> None:
    """Raise UsageError for a malformed reference, a missing file or a missing library."""
    if hub_reference(spec.model) is None:
        _check_files(spec.model)
    else:
        check_download(spec.model)
    if not installed_server() and not find_spec("xllamacpp"):
        raise missing_extra("local", "Running a model with no llama-server on PATH")


def check_download(model: str) -> None:
    if hub_reference(model) is None:
        hint = f"{REFERENCE_HINT} 'forge models search' finds them."
        raise UsageError(Problem(f"{model[:200]!r} is not a Hugging Face reference", hint=hint))
    if find_model(model) is None and not all(map(find_spec, _DOWNLOAD_LIBRARIES)):
        raise missing_extra("local", f"Downloading {model}")


def _check_files(model: str) -> None:
    hint = "A runtime's model is the path of a GGUF file, or hf:owner/repo[/file.gguf]."
    for part in map(Path, parts_of(model)):
        if not part.is_file():
            cause = "is a folder" if part.is_dir() else "does not exist"
            raise UsageError(Problem(f"the model file {part} {cause}", hint=hint))
