"""The build hook that makes the extra `yolo` work on a Linux machine without libGL.

`ultralytics` requires opencv-python, which does not load there. Requiring opencv-python-headless everywhere would
overwrite the `cv2` of a desktop, and no environment marker tells the two machines apart.
"""

import ctypes
import sys
from typing import Any

_GUI_LIBRARIES = ("libGL.so.1", "libgthread-2.0.so.0", "libxcb.so.1")  # opencv-python links, and does not bundle, these


def has_gui_libraries() -> bool:
    try:
        for name in _GUI_LIBRARIES:
            ctypes.CDLL(name)
    except OSError:
        return False
    return True


def pdm_build_initialize(context: Any) -> None:
    metadata = context.config.metadata
    metadata["dynamic"].remove("optional-dependencies")
    if sys.platform == "linux" and not has_gui_libraries():
        extras = metadata["optional-dependencies"]
        extras["yolo"] = extras["yolo-headless"]
