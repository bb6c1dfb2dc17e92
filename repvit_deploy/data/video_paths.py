"""Recognize video files by name, without importing a decoder."""

from pathlib import Path

_VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv", ".gif"}
_VIDEO_SUFFIXES |= {".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".mxf", ".dav", ".y4m", ".ivf", ".mjpeg", ".mjpg"}
_VIDEO_SUFFIXES |= {".h264", ".264", ".h265", ".265", ".hevc"}


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEO_SUFFIXES
