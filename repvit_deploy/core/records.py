"""Base classes of stored JSON documents, with a format version, a size limit, and errors that name the file."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from typing_extensions import Self

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.files import annotate_write_errors, write_atomically
from repvit_deploy.core.report_files import MAX_REPORT_BYTES, require_replaceable_report


class Record(BaseModel):
    """A JSON object. The alias of a field is its key in stored files."""

    model_config = ConfigDict(defer_build=True, protected_namespaces=(), validate_by_name=True, serialize_by_alias=True)


class Document(Record):
    """The top-level record of a JSON file."""

    format_version: Literal[1] = 1

    def serialize_json(self) -> bytes:
        return self.model_dump_json(indent=2).encode()

    def save(self, path: Path) -> None:
        require_replaceable_report(path)
        write_atomically(path, self.serialize_json())

    @classmethod
    def read(cls, path: Path) -> Self:
        if path.stat().st_size > MAX_REPORT_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_REPORT_BYTES >> 20} MiB for a report.")
        return cls.parse(path.read_text(encoding="utf-8-sig", errors="replace"), str(path))

    @classmethod
    def parse(cls, text: str, origin: str) -> Self:
        """Validate the JSON `text`. `origin` names its file in error messages."""
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            details = error.errors()[0]
            if details["loc"] == ("format_version",):
                raise UserError(f"{origin} has format version {details['input']}. Upgrade repvit-deploy.") from error
            location = ".".join(map(str, details["loc"])) or "file"
            raise UserError(f"{origin} is not a valid {cls.__name__} ({location}: {details['msg']}).") from error


def write_report(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # /dev/stdout or a named pipe, which an atomic rename would replace
        with annotate_write_errors(path):
            path.write_bytes(content)
    else:
        write_atomically(path.resolve(), content)
