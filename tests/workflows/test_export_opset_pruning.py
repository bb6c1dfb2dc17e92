"""`export --opset` with `--prune`."""

import pytest

from repvit_deploy import UserError, export_model
from repvit_deploy.frontend.pruning import pruner


def test_unsupported_opset_is_rejected_before_pruning(checkpoint, images, monkeypatch):
    monkeypatch.setattr(pruner, "prune_model", lambda *_: pytest.fail("the pruning search started"))
    with pytest.raises(UserError, match="lowest opset that works is 13"):
        export_model(checkpoint, opset=11, prune=True, precision="int8", data=images)
