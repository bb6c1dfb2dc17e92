"""Write the JSON of a `PredictReport` one video frame at a time."""

import json
from pathlib import Path
from typing import BinaryIO

from repvit_deploy.core.files import annotate_write_errors
from repvit_deploy.core.records import write_report
from repvit_deploy.storage.predictions import FramePrediction, PredictReport, VideoPrediction

_REPORT_END = b"]}\n"
_UNFINISHED_VIDEO_END = b'\n],"status":"incomplete"}' + _REPORT_END


class PredictionWriter:
    """Each write ends with the closing brackets, which the next overwrites, so the file is always valid JSON.

    A pipe cannot be rewound, and receives the brackets only once. The file is opened for the first result, so an
    input that cannot be read does not destroy an earlier report.
    """

    def __init__(self, path: Path, report: PredictReport) -> None:
        self._path = path
        self._report = report
        self._file: BinaryIO | None = None
        self._offset = 0
        self._finished_count = 0  # of the report's videos
        self._open_video: VideoPrediction | None = None
        self._is_closed = False

    def write_frame(self, video: VideoPrediction, frame: FramePrediction) -> None:
        """Append `frame` to `video`, which is the last of the report's videos."""
        separator = b",\n"
        if video is not self._open_video:
            self._finish_videos(len(self._report.videos) - 1)
            self._start_video(video)
            separator = b"\n"
        self._append_content(separator + frame.model_dump_json(exclude_none=True).encode(), _UNFINISHED_VIDEO_END)

    def write_summaries(self) -> None:
        """End each of the report's videos with its status."""
        if self._report.images or any(video.frame_count for video in self._report.videos):
            self._finish_videos(len(self._report.videos))

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if not self._report.videos:
            write_report(self._path, self._report.serialize_json())
            return
        self.write_summaries()
        if self._file:
            self._append_content(f'],\n"notes":{json.dumps(self._report.notes)}}}\n'.encode(), b"")
            self._file.close()

    def _start_video(self, video: VideoPrediction) -> None:
        separator = ",\n" if self._finished_count else "\n"
        self._append_content(
            f'{separator}{{"video":{json.dumps(video.video)},"frames":['.encode(), _UNFINISHED_VIDEO_END
        )
        self._open_video = video

    def _finish_videos(self, video_count: int) -> None:
        for video in self._report.videos[self._finished_count : video_count]:
            if video is not self._open_video:
                self._start_video(video)
            summary = video.model_dump_json(exclude={"video", "frames"}).encode()
            self._append_content(b"\n]," + summary[1:], _REPORT_END)
            self._finished_count += 1

    def _create_file(self) -> BinaryIO:
        path = self._path
        if path.is_file():  # replace it, as every report does: another descriptor or hard link keeps its content
            path = path.resolve()
            path.unlink()
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("wb")

    def _append_content(self, content: bytes, suffix: bytes) -> None:
        with annotate_write_errors(self._path):
            if self._file is None:
                self._file = self._create_file()
                header = self._report.model_dump_json(exclude={"videos", "notes"}).encode()
                content = header[:-1] + b',\n"videos":[' + content
            if self._file.seekable():
                self._file.seek(self._offset)
                self._file.write(content + suffix)
            else:
                self._file.write(content)
            self._file.flush()
        self._offset += len(content)
