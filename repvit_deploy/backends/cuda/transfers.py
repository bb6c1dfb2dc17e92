"""The copies of one batch between the host and the GPU, which overlap the inference of the batch before it.

    upload stream:   host_input -> staging buffer, event "uploaded"
    compute stream:  wait for "uploaded", staging buffer -> model input, inference, outputs -> host, event "downloaded"

A CUDA graph reads its input from a fixed address, which the previous inference is still using during the upload. The
copy from the staging buffer stays within GPU memory, and takes microseconds.
"""

import threading
from collections.abc import Callable
from typing import Any

from repvit_deploy.backends.cuda.driver import (
    DeviceBuffer,
    activate_context,
    allocate_pinned_array,
    call_driver,
    register_finalizer,
)
from repvit_deploy.core.arrays import Outputs

_CU_EVENT_DISABLE_TIMING = 2


class TransferBuffers:
    """The pinned memory, staging buffer and events of one batch in progress."""

    def __init__(self, input_buffer: DeviceBuffer, output_buffers: list[DeviceBuffer]) -> None:
        self.host_input = allocate_pinned_array(input_buffer.shape, input_buffer.dtype)
        self._host_outputs = [allocate_pinned_array(buffer.shape, buffer.dtype) for buffer in output_buffers]
        self._staging_buffer = DeviceBuffer(input_buffer.shape, input_buffer.dtype)
        self._uploaded_event = self._create_event()
        self._downloaded_event = self._create_event()
        # If the runner is collected with a batch in progress, its copies must end before this memory is freed.
        register_finalizer(self, "cuEventSynchronize", self._downloaded_event)

    def upload_input(self, upload_stream: Any) -> None:
        staging = self._staging_buffer
        call_driver(
            "cuMemcpyHtoDAsync", staging.address, self.host_input.ctypes.data, staging.byte_count, upload_stream
        )
        call_driver("cuEventRecord", self._uploaded_event, upload_stream)

    def move_input(self, input_buffer: DeviceBuffer, stream: Any) -> None:
        staging = self._staging_buffer
        call_driver("cuStreamWaitEvent", stream, self._uploaded_event, 0)
        call_driver("cuMemcpyDtoDAsync", input_buffer.address, staging.address, staging.byte_count, stream)

    def download_outputs(self, output_buffers: list[DeviceBuffer], stream: Any) -> None:
        for host_output, buffer in zip(self._host_outputs, output_buffers, strict=True):
            call_driver("cuMemcpyDtoHAsync", host_output.ctypes.data, buffer.address, buffer.byte_count, stream)
        call_driver("cuEventRecord", self._downloaded_event, stream)

    def read_outputs(self) -> Outputs:
        """Wait for the download, and return a copy of it in pageable memory."""
        activate_context()
        call_driver("cuEventSynchronize", self._downloaded_event)
        return [host_output.copy() for host_output in self._host_outputs]

    def _create_event(self) -> Any:
        return register_finalizer(self, "cuEventDestroy", call_driver("cuEventCreate", _CU_EVENT_DISABLE_TIMING))


class PendingInference:
    """One submitted batch. Its outputs are read once: by its caller, or by a later batch that needs its buffers."""

    def __init__(self, buffers: TransferBuffers, wait_for_launch: Callable[[], object]) -> None:
        self._buffers: TransferBuffers | None = buffers
        self._wait_for_launch = wait_for_launch
        self._result: Outputs | Exception | None = None
        self._lock = threading.Lock()

    @property
    def is_complete(self) -> bool:
        return self._result is not None

    def collect_outputs(self) -> Outputs:
        result = self._wait_for_result()
        if isinstance(result, Exception):
            raise result
        return result

    def release_buffers(self) -> TransferBuffers:
        """Wait for the inference, and return its buffers for reuse. Only `collect_outputs` raises its error."""
        self._wait_for_result()
        buffers, self._buffers = self._buffers, None
        assert buffers is not None
        return buffers

    def _wait_for_result(self) -> Outputs | Exception:
        with self._lock:
            if self._result is None:
                assert self._buffers is not None
                try:
                    self._wait_for_launch()
                    self._result = self._buffers.read_outputs()
                except Exception as error:  # each runtime has its own exception types
                    self._result = error
            return self._result
