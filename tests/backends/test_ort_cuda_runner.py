"""The control flow of `OrtCudaRunner`, on a fake CUDA provider."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
from fakes import clear_hardware_caches, install_fake_cuda, install_fake_nvidia_smi

from repvit_deploy.backends.registry import get_reference_backend

HEADER = '<ir_version: 8, opset_import: ["": 18]>'
NEGATION_MODEL = f"{HEADER} negate (float[N, 4] x) => (float[N, 4] y) {{y = Neg(x)}}"
NONZERO_MODEL = f"{HEADER} nonzero (float[N, 4] x) => (int64[2, M] y) {{y = NonZero(x)}}"
UNIQUE_MAX_MODEL = f"{HEADER} maximum (float[N, 4] x) => (float[1] y) {{values = Unique(x) y = ReduceMax(values)}}"


@pytest.fixture(autouse=True)
def fake_onnxruntime(monkeypatch, tmp_path):
    clear_hardware_caches()
    install_fake_nvidia_smi(monkeypatch, tmp_path)
    yield install_fake_cuda(monkeypatch)
    clear_hardware_caches()


def create_runner(model_text):
    return get_reference_backend().create_runner(onnx.parser.parse_model(model_text).SerializeToString(), device="cuda")


def assert_negates_each_input(runner):
    for seed, batch_size in enumerate([1, 1, 3, 3, 1]):
        images = np.random.default_rng(seed).random((batch_size, 4), np.float32)
        np.testing.assert_array_equal(runner(images)[0], -images)


def test_timer_replays_a_graph_without_synchronization_or_tf32():
    runner = create_runner(NEGATION_MODEL)
    assert_negates_each_input(runner)
    timer = runner.create_timer(np.ones((1, 4), np.float32))
    replay_count = runner.session.replay_count
    timer()
    assert runner.uses_cuda_graph is True
    assert runner.session.replay_count == replay_count + 1
    assert runner.session.synchronization_count == 0
    assert runner.session.provider_options["use_tf32"] == "0"


@pytest.mark.parametrize("graph_fault", ["cpu nodes", "capture error", "stale replay"])
def test_unusable_graph_falls_back_to_a_plain_session(fake_onnxruntime, graph_fault):
    fake_onnxruntime.graph_fault = graph_fault
    runner = create_runner(NEGATION_MODEL)
    assert_negates_each_input(runner)
    assert runner.uses_cuda_graph is False
    assert runner.session.provider_options["enable_cuda_graph"] == "0"
    assert runner.session.synchronization_count == 0


def test_data_dependent_output_shape_follows_each_input():
    runner = create_runner(NONZERO_MODEL)
    for values in ([[0, 1, 0, 0]], [[1, 1, 0, 1]]):
        images = np.array(values, np.float32)
        np.testing.assert_array_equal(runner(images)[0], np.nonzero(images))
        assert runner.create_timer(images)() > 0
    assert runner.uses_cuda_graph is False


def test_missing_cuda_library_is_named_with_its_fix(fake_onnxruntime, capsys):
    fake_onnxruntime.missing_libraries = ["libcurand.so.10"]
    problem = get_reference_backend().find_gpu_problem()
    assert "cannot load libcurand.so.10" in problem
    assert 'pip install ".[cu13]"' in problem
    assert capsys.readouterr().out == ""


def test_data_dependent_operator_with_a_fixed_output_shape_uses_the_bound_buffers():
    runner = create_runner(UNIQUE_MAX_MODEL)
    collectors = [
        runner.submit_batch((1, 4), np.dtype(np.float32), lambda array, value=value: array.fill(value))
        for value in range(4)
    ]
    assert [collect_outputs()[0].item() for collect_outputs in collectors] == [0, 1, 2, 3]
    assert runner.session.thread_ids
    assert runner.uses_cuda_graph is False


def test_session_runs_on_one_thread_which_ends_on_close():
    runner = create_runner(NEGATION_MODEL)
    inputs = [np.full((1, 4), value, np.float32) for value in range(16)]
    timer = runner.create_timer(inputs[0])
    with ThreadPoolExecutor(4) as executor:
        np.testing.assert_array_equal([-output for (output,) in executor.map(runner, inputs)], inputs)
    timer()
    (thread_id,) = runner.session.thread_ids
    assert thread_id != threading.get_ident()
    runner.close()
    assert thread_id not in [thread.ident for thread in threading.enumerate()]


def test_failed_run_is_raised_to_its_own_caller(monkeypatch):
    runner = create_runner(NEGATION_MODEL)
    assert_negates_each_input(runner)
    monkeypatch.setattr(runner.session, "replay_count", None)
    collect_outputs = runner.submit_batch((1, 4), np.dtype(np.float32), lambda array: array.fill(0))
    runner.start_task(lambda: setattr(runner.session, "replay_count", 0))
    assert_negates_each_input(runner)
    with pytest.raises(TypeError):
        collect_outputs()
