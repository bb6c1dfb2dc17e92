"""Measure model files in a subprocess, so that each measurement gets a new memory layout and CPU placement."""

import subprocess
import sys
import tempfile

from repvit_deploy.core.errors import DeployError, UserError
from repvit_deploy.core.records import Record
from repvit_deploy.evaluation.latency.end_to_end import StageFractions, sample_end_to_end
from repvit_deploy.evaluation.latency.frame_set import FrameSet
from repvit_deploy.evaluation.latency.memory import measure_peak_rss_mib
from repvit_deploy.evaluation.latency.sampling import Rounds, sample_latencies
from repvit_deploy.inference.model_file import ModelFile
from repvit_deploy.storage.reports import Profile

_MIN_ROUND_COUNT = 4


class WorkerRequest(Record):
    model_files: list[ModelFile]
    thread_count: int
    seconds: float | None = None  # None requests the peak memory and profile of one file, instead of latencies
    frame_set: FrameSet | None = None  # requests end-to-end latencies on these frames


class WorkerResult(Record):
    rounds: list[Rounds] = []  # one entry per model file
    cuda_graph_flags: list[bool | None] = []  # `Runner.uses_cuda_graph` of each model file
    stage_fractions: list[StageFractions] = []  # one entry per model file, in an end-to-end measurement
    peak_mib: float | None = None
    profile: Profile | None = None


def run_in_subprocess(request: WorkerRequest) -> WorkerResult:
    """Call `execute_request` in a new Python process. Raise `UserError` if that process fails."""
    with tempfile.TemporaryDirectory() as empty_directory:  # `python -m` imports from the working directory
        process = subprocess.run(
            [sys.executable, "-m", __name__],
            input=request.model_dump_json().encode(),
            capture_output=True,
            check=False,
            cwd=empty_directory,
        )
    if process.returncode:
        last_error_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        model_name = request.model_files[0].name
        raise UserError(last_error_line or f"The process that ran {model_name} exited with code {process.returncode}.")
    return WorkerResult.model_validate_json(process.stdout.splitlines()[-1])


def execute_request(request: WorkerRequest) -> WorkerResult:
    """Take the measurements of `request` in this process."""
    if request.seconds is None:
        (model_file,) = request.model_files
        return _profile_file(model_file, request.thread_count)
    if request.frame_set:
        rounds, fractions = sample_end_to_end(
            request.model_files,
            request.frame_set,
            request.thread_count,
            request.seconds,
            min_round_count=_MIN_ROUND_COUNT,
        )
        return WorkerResult(rounds=rounds, stage_fractions=fractions)
    runners = []
    timers = []
    for model_file in request.model_files:
        runner = model_file.create_runner(request.thread_count)
        runners.append(runner)
        timers.append(runner.create_timer(model_file.create_example_input()))
    rounds = sample_latencies(timers, request.seconds, min_round_count=_MIN_ROUND_COUNT)
    return WorkerResult(rounds=rounds, cuda_graph_flags=[runner.uses_cuda_graph for runner in runners])


def _profile_file(model_file: ModelFile, thread_count: int) -> WorkerResult:
    # This imports onnx, which a latency request does not need.
    from repvit_deploy.evaluation.latency.model_statistics import profile_model_file

    measure_peak_mib = measure_peak_rss_mib
    if model_file.device == "cuda":
        from repvit_deploy.backends.cuda.runner import measure_gpu_peak_mib

        measure_peak_mib = measure_gpu_peak_mib
    peak_mib = measure_peak_mib(lambda: model_file.create_runner(thread_count))
    return WorkerResult(peak_mib=peak_mib, profile=profile_model_file(model_file, thread_count))


def _serve_request() -> None:
    """Read a request from stdin, and write its result as the last line of stdout, after any runtime's log output."""
    try:
        result = execute_request(WorkerRequest.model_validate_json(sys.stdin.buffer.read()))
    except DeployError as error:
        sys.exit(" ".join(str(error).split()))
    print(f"\n{result.model_dump_json(ensure_ascii=True)}")


if __name__ == "__main__":
    _serve_request()
