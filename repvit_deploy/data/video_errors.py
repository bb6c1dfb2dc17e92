"""The error of a video that ends early. It is apart from the decoders, which import optional packages."""

from repvit_deploy.core.errors import UserError


class IncompleteVideoError(UserError):
    """A video is truncated or corrupt, or its source failed. `frame_count` frames were read."""

    def __init__(self, message: str, frame_count: int = 0) -> None:
        super().__init__(message)
        self.frame_count = frame_count
