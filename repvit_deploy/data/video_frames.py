"""A decoded video frame, and its conversion to an upright BGR array."""

import threading
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
from av.filter import Graph
from av.video.reformatter import VideoReformatter

from repvit_deploy.core.spec import Size

_TRANSPOSE_FILTER = "transpose"  # by default, about the main diagonal


class FrameConverter:
    """Converts the frames of one stream. The display matrix of `first_frame` gives their orientation."""

    def __init__(self, first_frame: av.VideoFrame) -> None:
        self._filter_names = _get_orientation_filters(first_frame)
        self.is_transposed = _TRANSPOSE_FILTER in self._filter_names
        self._lock = threading.Lock()  # the reader's thread and the application both convert frames
        self._reformatter = VideoReformatter()
        self._filter_graph: Graph | None = None
        self._filter_input: tuple[int, int, str] | None = None

    def convert_to_bgr(self, frame: av.VideoFrame) -> np.ndarray:
        with self._lock:
            if self._filter_names:
                frame = self._orient_frame(frame)
            image = self._reformatter.reformat(frame, format="bgr24", threads=1).to_ndarray()
        # A BGR frame is not converted, and the decoder may still read its buffer.
        return image.copy() if frame.format.name == "bgr24" else np.ascontiguousarray(image)

    def _orient_frame(self, frame: av.VideoFrame) -> av.VideoFrame:
        filter_input = frame.width, frame.height, frame.format.name
        if self._filter_graph is None or filter_input != self._filter_input:
            graph = Graph()
            graph.threads = 1
            source = graph.add_buffer(
                width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
            )
            graph.link_nodes(source, *map(graph.add, self._filter_names), graph.add("buffersink")).configure()
            self._filter_graph, self._filter_input = graph, filter_input
        self._filter_graph.vpush(frame)
        return self._filter_graph.vpull()


def _get_orientation_filters(frame: av.VideoFrame) -> list[str]:
    """Read the display matrix, which maps (x, y) to (a x + c y, b x + d y), to the nearest quarter turn."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return []
    a, b, _, c, d = np.frombuffer(side_data, np.int32)[:5].tolist()
    is_transposed = abs(b) > abs(a)
    x_scale, y_scale = (c, b) if is_transposed else (a, d)
    conditions = {_TRANSPOSE_FILTER: is_transposed, "hflip": x_scale < 0, "vflip": y_scale < 0}
    return [filter_name for filter_name, is_required in conditions.items() if is_required]


@dataclass(frozen=True)
class DecodedFrame:
    """A frame in the codec's pixel format. A caller that skips it pays for no conversion."""

    index: int
    timestamp: float  # in seconds since the first frame
    duration: float
    _frame: av.VideoFrame
    _converter: FrameConverter

    @property
    def size(self) -> Size:
        """The height and width of the upright frame."""
        height, width = self._frame.height, self._frame.width
        return (width, height) if self._converter.is_transposed else (height, width)

    def convert_to_bgr(self) -> np.ndarray:
        """Return the upright frame as a height x width x 3 uint8 array, with the colors that OpenCV decodes."""
        return self._converter.convert_to_bgr(self._frame)
