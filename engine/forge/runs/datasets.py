"""The files of a Hugging Face data set that an `hf://datasets/…` address names."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote

from msgspec import json

from forge.core.errors import Problem, SetupError, UsageError, missing_extra, suggest
from forge.results.atomic_write import place_bytes

SCHEME = "hf://"

_ADDRESS = re.compile(
    r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?/(?P<path>.+)"
)
_DUCKDB_REVISIONS = {"~parquet": "refs/convert/parquet"}


class Dataset:
    """All its files come from one commit, even if the branch moves while they are read."""

    def __init__(self, address: str) -> None:
        if not (parts := _ADDRESS.fullmatch(address)):
            hint = "Write hf://datasets/OWNER/NAME/PATH, or hf://datasets/OWNER/NAME@REVISION/PATH."
            raise UsageError(Problem(f"{address} does not name files of a data set", hint=hint))
        if not find_spec("huggingface_hub"):
            raise missing_extra("hub", "Reading from Hugging Face")
        self._address, self._repo, path = address, parts["repo"], parts["path"]
        self._root = address.removesuffix(path)
        revision = unquote(parts["revision"] or "main")
        with self._explained():
            from huggingface_hub import HfApi

            self._hub = HfApi(library_name="forge")
            self._commit = self._hub.resolve_revision(
                self._repo, repo_type="dataset", revision=_DUCKDB_REVISIONS.get(revision, revision)
            ).resolved
            listed = self._listing()
        self.is_glob = path not in listed
        pattern = re.compile(glob.translate(path, recursive=True, seps="/"))
        self.names = sorted(filter(pattern.match, listed)) if self.is_glob else [path]
        if not self.names:
            raise UsageError(Problem(f"no file matches {address}", hint=suggest(path, listed, "files")))

    def files(self) -> Iterator[tuple[str, Path]]:
        """Each one's address and local copy. It is downloaded only when it is reached."""
        for name in self.names:
            with self._explained():
                copy = self._hub.hf_hub_download(self._repo, name, repo_type="dataset", revision=self._commit)
            yield self._root + name, Path(copy)

    def _listing(self) -> list[str]:
        """It is kept, so that offline a glob cannot take the files in the cache to be all there are."""
        from huggingface_hub import cached_assets_path

        kept = cached_assets_path("forge", self._repo, "listings") / f"{self._commit}.json"
        if kept.is_file():
            return json.decode(kept.read_bytes(), type=list[str])
        names = self._hub.list_repo_files(self._repo, repo_type="dataset", revision=self._commit)
        place_bytes(kept, json.encode(names))
        return names

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """The library's messages quote the server, which could repeat the token, so none is passed on."""
        from httpx2 import HTTPError
        from huggingface_hub import errors

        def refusal(cause: str, hint: str | None = None) -> UsageError:
            return UsageError(Problem(f"{self._address}: {cause}", hint=hint))

        try:
            yield
        except errors.GatedRepoError:
            raise refusal("it is gated", "Accept its terms on Hugging Face, and set HF_TOKEN.") from None
        except errors.RepositoryNotFoundError:
            raise refusal("there is no such data set", "A private one needs HF_TOKEN.") from None
        except errors.RevisionNotFoundError:
            raise refusal("there is no such revision") from None
        except errors.HFValidationError:
            raise refusal("that is not a name that a data set can have") from None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status in (401, 403):
                raise refusal(f"Hugging Face refused with {status}", "Check HF_TOKEN.") from None
            raise SetupError(f"{self._address}: Hugging Face answered {status}") from None
        except (
            errors.RevisionResolutionError,
            errors.LocalEntryNotFoundError,
            errors.OfflineModeIsEnabled,
            HTTPError,
        ):
            cause = "it is not all in the cache, and Hugging Face could not be reached or refused"
            raise SetupError(f"{self._address}: {cause}") from None
        except OSError as error:
            cause = error.strerror or "a file did not arrive whole"
            raise SetupError(f"cannot download {self._address}: {cause}") from None
