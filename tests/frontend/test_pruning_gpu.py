import pytest

from repvit_deploy import export_model

MAX_DROP = 3


@pytest.mark.gpu
@pytest.mark.parametrize("fixture_name", ["classifier", "detector"])
def test_pruning_on_cuda_stays_within_budget(fixture_name, request):
    trained_model = request.getfixturevalue(fixture_name)
    if fixture_name == "classifier":
        options = {"data": trained_model.images, "task": "classify"}
    else:
        options = {"data": trained_model.data}

    run = export_model(trained_model.checkpoint_path, prune=True, prune_seconds=30, max_drop=MAX_DROP, **options)

    report = run.manifest.artifacts["pruned.safetensors"].pruning
    assert report.device == "cuda"
    accepted_trials = [trial for trial in report.trials if trial.accepted]
    assert accepted_trials
    assert all(trial.cost < 1 and trial.accuracy.drop <= MAX_DROP for trial in accepted_trials)
    # The selection depends on measured latency, which is too noisy to assert for such small models.
    if report.selected_index is not None:
        assert run.manifest.artifacts["model.pruned.onnx"].onnx.pruned.accuracy.drop <= MAX_DROP
