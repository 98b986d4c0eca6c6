"""Every call to Hugging Face. Downloads go to its standard cache, which other programs share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import TensorInfo, httpx  # type: ignore[attr-defined]

from engine.models.names import HubName
from engine.protocol.errors import StartupError

LISTING_TIMEOUT_SECONDS = 20


class HubUnreachableError(StartupError):
    """The hub gave no answer, as opposed to saying no."""


class Repo:
    """One commit of a repo, so that a push during a download cannot mix two versions."""

    def __init__(self, name: HubName) -> None:
        self.id = name.repo
        # The client logs each retry and every hint from the server, which would bury our one line.
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        self._api = huggingface_hub.HfApi()
        with _explained(self.id):
            info = self._api.model_info(
                self.id, revision=name.revision, timeout=LISTING_TIMEOUT_SECONDS
            )
        self.commit = str(info.sha)
        self.files = [PurePosixPath(file.rfilename) for file in info.siblings or []]

    def has(self, file: str) -> bool:
        return PurePosixPath(file) in self.files

    def download(self, file: str) -> Path:
        with _explained(self.id):
            return Path(self._api.hf_hub_download(self.id, file, revision=self.commit))

    def tensors(self, file: str) -> dict[str, TensorInfo]:
        """What a safetensors file holds, read from its header without downloading the rest."""
        with _explained(self.id):
            header = self._api.parse_safetensors_file_metadata(self.id, file, revision=self.commit)
        return header.tensors


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    """Turn the client's errors, which run to many lines, into one that says what to do."""
    try:
        yield
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{repo} is gated: accept its terms on Hugging Face, then set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"{repo} is neither a file here nor a repo on Hugging Face. Check the spelling, or set "
            "HF_TOKEN if it is private."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{repo} has no such branch or commit.") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        kind = HubUnreachableError if status >= 500 or status == 429 else StartupError
        reason = error.server_message or error.response.reason_phrase
        raise kind(f"Hugging Face answered {status} for {repo}: {reason}") from error
    except (httpx.HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
        raise HubUnreachableError(
            f"Cannot reach Hugging Face to download {repo}: {error}"
        ) from error
    except (errors.SafetensorsParsingError, RuntimeError, errors.XetDownloadError) as error:
        raise StartupError(f"Cannot download {repo}: {error}") from error
