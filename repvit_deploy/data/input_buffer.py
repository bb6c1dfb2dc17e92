"""A preallocated input array, into which frames are resized, padded and normalized."""

import numpy as np

from repvit_deploy.core.spec import LETTERBOX_PAD_VALUE, Letterbox, ModelSpec, Size
from repvit_deploy.data.center_crop import crop_center
from repvit_deploy.data.frames import Frame, convert_channel_count, has_rgb_order
from repvit_deploy.data.images import InputEncoder, is_center_cropped


class InputBuffer:
    """`array` is an input batch of `spec`. Nothing else may write to it, since its padding is reused."""

    def __init__(self, spec: ModelSpec, array: np.ndarray) -> None:
        self.array = array
        self._spec = spec
        self._encoder = InputEncoder(spec, is_bgr=has_rgb_order(spec))
        self._content_sizes: list[Size | None] = [None] * len(array)  # for which each image has been padded

    def write_frame(self, index: int, frame: Frame, letterbox: Letterbox) -> None:
        """Write `frame` to image `index` of `array`, at the position that `letterbox` defines."""
        channel_count = self._spec.channels
        if is_center_cropped(self._spec):
            pixels = convert_channel_count(frame.get_pixels(), channel_count)
            content = crop_center(pixels, self._spec.preprocessing, letterbox.canvas_size, has_rgb_order(self._spec))
        else:
            content = convert_channel_count(frame.resize_pixels(letterbox.content_size), channel_count)
        if letterbox.content_size not in (self._content_sizes[index], letterbox.canvas_size):
            self._write_padding(self.array[index], letterbox)
        self._content_sizes[index] = letterbox.content_size
        self._encoder.write_pixels(content, self.array[index], letterbox.top, letterbox.left)

    def _write_padding(self, target: np.ndarray, letterbox: Letterbox) -> None:
        """Write only the four borders, because pinned memory is padded for every frame."""
        padding = self._encode_padding()
        top, left = letterbox.top, letterbox.left
        height, width = letterbox.content_size
        for rows, columns in (np.s_[:top, :], np.s_[top + height :, :], np.s_[:, :left], np.s_[:, left + width :]):
            if self._spec.channel_order:
                target[rows, columns] = LETTERBOX_PAD_VALUE
            else:
                target[:, rows, columns] = padding

    def _encode_padding(self) -> np.ndarray:
        """Return one pixel of padding in the input's format."""
        pixel = np.empty(self._spec.get_input_shape(1, (1, 1))[1:], self.array.dtype)
        self._encoder.write_pixels(np.full((1, 1, self._spec.channels), LETTERBOX_PAD_VALUE, np.uint8), pixel)
        return pixel
