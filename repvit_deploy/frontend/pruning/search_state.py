"""The trials of a pruning search, and their stored form, from which an interrupted search resumes."""

import io
import zipfile
from dataclasses import dataclass

from repvit_deploy.core.records import Record
from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.pruning.cost_model import CostCoefficients
from repvit_deploy.frontend.pruning.network import PrunedModel
from repvit_deploy.frontend.pruning.serialization import deserialize_pruned_model, serialize_pruned_model
from repvit_deploy.storage.manifest import Accuracy

_INDEX_FILENAME = "search.json"
_MAX_STORED_LOSS = 1e30  # JSON has no infinity


@dataclass(frozen=True, eq=False)
class Trial:
    model: PrunedModel
    cost: float  # as a fraction of the unpruned model's cost
    loss: float  # of distillation, on held-out images
    accuracy: Accuracy
    usage: float  # the accuracy loss, relative to what the search allows
    is_long: bool  # whether the model had a long distillation

    @property
    def is_accepted(self) -> bool:
        return self.usage <= 1

    @property
    def architecture(self) -> tuple[float, bool]:
        """Equal for trials that differ only in their training."""
        return self.cost, self.model.use_relu


@dataclass(frozen=True)
class SearchState:
    trials: list[Trial]
    coefficients: CostCoefficients
    elapsed_seconds: float
    step_count: int


class _StoredTrial(Record):
    cost: float
    loss: float
    accuracy: Accuracy
    usage: float
    is_long: bool


class _StoredIndex(Record):
    trials: list[_StoredTrial]
    coefficients: CostCoefficients
    elapsed_seconds: float
    step_count: int


def serialize_search_state(base_graph: Graph, state: SearchState) -> bytes:
    """Return a ZIP archive with a JSON index, and the safetensors of each trial."""
    stored_trials = [
        _StoredTrial(
            cost=trial.cost,
            loss=min(trial.loss, _MAX_STORED_LOSS),
            accuracy=trial.accuracy,
            usage=trial.usage,
            is_long=trial.is_long,
        )
        for trial in state.trials
    ]
    index = _StoredIndex.model_validate(vars(state) | {"trials": stored_trials})
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(_INDEX_FILENAME, index.model_dump_json())
        for number, trial in enumerate(state.trials):
            archive.writestr(f"{number}.safetensors", serialize_pruned_model(base_graph, trial.model))
    return buffer.getvalue()


def deserialize_search_state(base_graph: Graph, content: bytes) -> SearchState:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        index = _StoredIndex.model_validate_json(archive.read(_INDEX_FILENAME))
        trials = [
            Trial(deserialize_pruned_model(base_graph, archive.read(f"{number}.safetensors")), **dict(stored_trial))
            for number, stored_trial in enumerate(index.trials)
        ]
    return SearchState(trials, index.coefficients, index.elapsed_seconds, index.step_count)
