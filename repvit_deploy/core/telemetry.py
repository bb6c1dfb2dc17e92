"""Prevent dependencies from sending usage data, installing packages or editing the user's settings."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from platformdirs import user_cache_path


def disable_telemetry() -> None:
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")


@contextmanager
def isolate_ultralytics_environment() -> Iterator[None]:
    """Set the variables that Ultralytics reads on import. They are restored, so child processes are unaffected."""
    config_directory = user_cache_path("repvit-deploy")
    with suppress(OSError):  # with a read-only home directory, Ultralytics falls back to a temporary directory
        config_directory.mkdir(parents=True, exist_ok=True)
    saved_environment = dict(os.environ)
    os.environ.update(
        YOLO_AUTOINSTALL="false", YOLO_OFFLINE="true", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=str(config_directory)
    )
    try:
        yield
    finally:
        for name in set(os.environ) - set(saved_environment):
            del os.environ[name]
        os.environ.update(saved_environment)
