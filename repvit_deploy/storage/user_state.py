"""State that is stored outside the run directories: the last run, and the `--code` paths of each run."""

import json
import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.files import compute_sha256, write_atomically
from repvit_deploy.storage.run_directory import RUNS_DIRECTORY, get_relative_path

_LAST_RUN_PATH = RUNS_DIRECTORY / "last-run.txt"


def read_last_run() -> Path:
    if not _LAST_RUN_PATH.is_file():
        raise UserError(f"There is no last run: {_LAST_RUN_PATH} does not exist. Pass a checkpoint or a run directory.")
    return Path(_LAST_RUN_PATH.read_text(encoding="utf-8").removesuffix("\n"))


def write_last_run(directory: Path) -> None:
    with suppress(OSError):  # in a read-only working directory, the next command requires an explicit SOURCE
        write_atomically(_LAST_RUN_PATH, f"{get_relative_path(directory, Path())}\n".encode())


def record_run(directory: Path, checkpoint_sha256: str, code_paths: list[Path]) -> None:
    """Make `directory` the last run, and store its `code_paths`.

    The paths go to the user state directory, so that a copied run directory cannot cause code to be imported.
    """
    write_last_run(directory)
    with suppress(OSError):  # with a read-only home directory, the next command requires --code again
        absolute_paths = [str(path.resolve()) for path in code_paths]
        write_atomically(_get_record_path(directory, checkpoint_sha256), json.dumps(absolute_paths).encode())


def read_code_paths(directory: Path, checkpoint_sha256: str) -> list[Path] | None:
    """Return the `--code` paths of the run, or None if this user did not create it at `directory`."""
    try:
        return [Path(path) for path in json.loads(_get_record_path(directory, checkpoint_sha256).read_bytes())]
    except OSError:
        return None


def _get_record_path(directory: Path, checkpoint_sha256: str) -> Path:
    key = compute_sha256(os.fsencode(directory.resolve()) + checkpoint_sha256.encode())
    return user_state_path("repvit-deploy") / "runs" / f"{key}.json"
