"""Runs in a child process: searches Hugging Face, and reports to the parent."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import msgspec
from huggingface_hub import ModelInfo, errors, list_models, model_info

from forge.core.certificates import BUNDLE_VARIABLES, HOW_TO_TRUST
from forge.core.errors import CallError
from forge.runtime.header import Kind
from forge.runtime.pull import HubModel, Report
from forge.runtime.reference import HubReference, choose_model, files_to_fetch, whole_models

_MOST_RESULTS = 20
_SIZES_SECONDS = 5
_KIND_OF_TASK: dict[str | None, Kind] = {
    "text-generation": "chat",
    "image-text-to-text": "chat",
    "feature-extraction": "embed",
    "sentence-similarity": "embed",
    "text-ranking": "rerank",
}

# Hugging Face's client trusts the system's store, but of these variables it reads only the first.
if _bundle := next(filter(None, map(os.environ.get, BUNDLE_VARIABLES)), None):
    os.environ["SSL_CERT_DIR" if os.path.isdir(_bundle) else "SSL_CERT_FILE"] = os.path.expanduser(_bundle)


def send(report: Report) -> None:
    # The leading newline parts the report from anything that a library left unfinished.
    print("\n" + msgspec.json.encode(report).decode(), flush=True)


def say(text: str) -> None:
    send(Report("progress", text))


@contextmanager
def reporting_failure(subject: str) -> Iterator[None]:
    try:
        yield
    except CallError as error:
        send(Report("unavailable" if error.unreachable else "unusable", error.message))
    except errors.GatedRepoError:
        send(Report("unusable", f"{subject} is gated: accept its terms on Hugging Face and set HF_TOKEN"))
    except errors.RepositoryNotFoundError:
        send(Report("unusable", f"Hugging Face has no {subject}; a private repository needs HF_TOKEN"))
    except Exception as error:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        permanent = status in (401, 403, 404) or isinstance(error, errors.HFValidationError)
        text = f"could not get {subject}: {_in_plain_words(error, status)}"
        send(Report("unusable" if permanent else "unavailable", text))


def _in_plain_words(error: Exception, status: int | None) -> str:
    if status == 429:
        return "Hugging Face has had too many requests (HTTP 429). Wait a minute, or set HF_TOKEN."
    if status in (401, 403):
        return f"Hugging Face refused the request (HTTP {status}). Check HF_TOKEN, and any proxy."
    if status == 404:
        return "Hugging Face does not have it (HTTP 404)."
    if status:
        return f"Hugging Face failed (HTTP {status}). Try again later."
    if "certificate" in str(error).lower():
        return f"{error}. {HOW_TO_TRUST}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set."
    if isinstance(error, httpx2.TimeoutException):
        return "Hugging Face did not answer in time. Try again."
    if isinstance(error, httpx2.TransportError):
        return "there is no connection to Hugging Face. Check the network, any proxy and HF_ENDPOINT."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def _search(query: str) -> list[HubModel]:
    listed = list_models(
        search=query,
        filter="gguf",
        sort="downloads",
        limit=_MOST_RESULTS,
        expand=["downloads", "likes", "gated", "siblings", "pipeline_tag"],
    )
    with ThreadPoolExecutor(_MOST_RESULTS) as pool:
        return list(pool.map(_describe, listed))


def _describe(repo: ModelInfo) -> HubModel:
    listing = [sibling.rfilename for sibling in repo.siblings or ()]
    models, sizes = whole_models(listing), _file_sizes(repo.id)
    needs = {model: files_to_fetch(model, listing) for model in models}
    return HubModel(
        f"hf:{repo.id}",
        repo.downloads or 0,
        repo.likes or 0,
        bool(repo.gated),
        models,
        choose_model(HubReference(repo.id, None), listing),
        {
            model: sum(sizes[file] for file in files)
            for model, files in needs.items()
            if sizes.keys() >= set(files)
        },
        _KIND_OF_TASK.get(repo.pipeline_tag),
    )


def _file_sizes(repo: str) -> dict[str, int]:
    """A search gives none. A result is still worth showing without them."""
    try:
        info = model_info(repo, files_metadata=True, timeout=_SIZES_SECONDS)
    except httpx2.HTTPError, OSError, ValueError:
        return {}
    return {each.rfilename: each.size for each in info.siblings or () if each.size is not None}


if __name__ == "__main__":
    with reporting_failure("search results"):
        send(Report("found", found=_search(sys.argv[1])))
