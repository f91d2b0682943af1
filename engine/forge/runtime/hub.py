"""Runs in a child process: searches Hugging Face, and reports to the parent."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from huggingface_hub import errors, list_models

from forge.core.certificates import BUNDLE_VARIABLES, HOW_TO_TRUST
from forge.core.errors import CallError
from forge.runtime.pull import HubModel, Report
from forge.runtime.reference import whole_models

_MOST_RESULTS = 20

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
        text = f"could not get {subject}: {type(error).__name__}: {error}"
        if "certificate" in text.lower():
            text += f". {HOW_TO_TRUST}"
        send(Report("unusable" if permanent else "unavailable", text))


def _search(query: str) -> list[HubModel]:
    listed = list_models(
        search=query,
        filter="gguf",
        sort="downloads",
        limit=_MOST_RESULTS,
        expand=["downloads", "likes", "gated", "siblings"],
    )
    return [
        HubModel(
            f"hf:{each.id}",
            each.downloads or 0,
            each.likes or 0,
            bool(each.gated),
            whole_models(sibling.rfilename for sibling in each.siblings or ()),
        )
        for each in listed
    ]


if __name__ == "__main__":
    with reporting_failure("search results"):
        send(Report("found", found=_search(sys.argv[1])))
