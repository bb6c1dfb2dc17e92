"""Hold the sampled frames of `--data` in a file without a name, which the system removes however the process ends."""

import tempfile
import threading
import weakref
from io import BytesIO
from pathlib import Path

from PIL import Image

from repvit_deploy.core.errors import UserError

_JPEG_QUALITY = 95


class FrameStore:
    """Images by path. No file exists at those paths."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - closed with this object
        weakref.finalize(self, self._file.close)
        self._extents: dict[Path, tuple[int, int]] = {}  # the offset and the size
        self._size = 0
        self._lock = threading.Lock()

    def add_image(self, path: Path, image: Image.Image) -> None:
        buffer = BytesIO()
        image.save(buffer, "JPEG", quality=_JPEG_QUALITY, subsampling="4:4:4")
        content = buffer.getvalue()
        message = f"The frames of --data cannot be stored in {tempfile.gettempdir()}. Free space, or set TMPDIR."
        try:
            with self._lock:
                self._file.seek(self._size)
                if self._file.write(content) != len(content):
                    raise UserError(message)
                self._extents[path] = self._size, len(content)
                self._size += len(content)
        except OSError as error:
            raise UserError(message) from error

    def read_bytes(self, path: Path) -> bytes:
        offset, size = self._extents[path]
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def open_image(self, path: Path) -> Image.Image:
        return Image.open(BytesIO(self.read_bytes(path)))
