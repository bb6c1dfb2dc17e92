"""The stored progress of a search, from which the same command resumes after Ctrl-C or a kill."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from repvit_deploy.core.files import compute_sha256, write_atomically
from repvit_deploy.core.records import Record
from repvit_deploy.core.spec import Size


class PruningPlan(Record):
    """The decisions that precede pruning. They depend on timings, so a resumed search must not make them again."""

    size: Size
    target: str
    target_speedup: float | None


class _Header(Record):
    plan: PruningPlan
    sha256: str  # of the pruning state


@dataclass(frozen=True)
class SearchStateFile:
    """One line of JSON, followed by the state of the pruning search."""

    path: Path

    def read_state(self) -> tuple[PruningPlan, bytes] | None:
        """Return None if there is no state, or if it is damaged."""
        if not self.path.is_file():
            return None
        header_line, _, state = self.path.read_bytes().partition(b"\n")
        try:
            header = _Header.model_validate_json(header_line)
        except ValidationError:
            return None
        return (header.plan, state) if header.sha256 == compute_sha256(state) else None

    def write_state(self, plan: PruningPlan, state: bytes) -> None:
        header = _Header(plan=plan, sha256=compute_sha256(state))
        write_atomically(self.path, header.model_dump_json().encode() + b"\n" + state)

    def delete_state(self) -> None:
        self.path.unlink(missing_ok=True)
