"""Exports from several threads, and under a supervisor that ignores SIGCHLD."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from helpers import create_tiny_classifier, run_onnx

from repvit_deploy import export_model


def test_concurrent_exports_each_match_their_checkpoint():
    models = [create_tiny_classifier(seed) for seed in range(3)]
    for index, model in enumerate(models):
        torch.save(model, f"{index}.pt")
    with ThreadPoolExecutor(len(models)) as pool:
        runs = list(pool.map(lambda index: export_model(f"{index}.pt", imgsz=16), range(len(models))))
    images = torch.rand(1, 3, 16, 16)
    for model, run in zip(models, runs, strict=True):
        torch.testing.assert_close(run_onnx(run.path, images), model(images), rtol=1e-4, atol=1e-5)


def test_cli_export_with_sigchld_ignored_succeeds_without_warnings(checkpoint):
    process = subprocess.run(
        [sys.executable, "-m", "repvit_deploy", "export", str(checkpoint), "-o", "run"],
        capture_output=True,
        text=True,
        check=False,
        preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN),
    )
    assert process.returncode == 0, process.stderr
    assert all(line.endswith(" ...") for line in process.stderr.splitlines()), process.stderr  # only progress
    images = torch.rand(1, 3, 32, 32)
    expected = create_tiny_classifier()(images)
    torch.testing.assert_close(run_onnx("run/model.onnx", images), expected, rtol=1e-4, atol=1e-5)
