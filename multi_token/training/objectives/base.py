"""The contract that every objective keeps."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypedDict, TypeVar

from pydantic import JsonValue
from torch import Tensor, nn
from transformers import TrainerState, TrainingArguments

from multi_token.data.dataset import Conversations, Example
from multi_token.inputs import collation
from multi_token.inputs.collation import Packer
from multi_token.inputs.processor import Processor
from multi_token.modalities.base import Modality
from multi_token.plugins import Registry
from multi_token.settings import base
from multi_token.settings.training import TrainSettings
from multi_token.training.answering import Answerer
from multi_token.training.sampling import CheckedRows, LazyRows, Sample, StreamedRows

Value = TypeVar("Value")
NEW_PROJECTOR_RATE = 1e-3


class TrainingBatch(TypedDict):
    count: int  # Of what the loss sums over.
    inputs: collation.Batch  # `model(**inputs).logits` has a row for each label.
    labels: Tensor  # The answers' tokens, one answer after another.


class Gather(Protocol):
    def __call__(
        self, function: Callable[[TrainingBatch], Sequence[Value]], rows: CheckedRows, indices: Sequence[int | Sample]
    ) -> list[Value]:
        """Joins the function's results for batches of these rows. The ranks share the work, with no gradients."""


@dataclass(frozen=True)
class ObjectiveData:
    training: CheckedRows | LazyRows | StreamedRows
    evaluation: CheckedRows | None
    used_indices: Callable[[], Sequence[int]]  # Of the training rows that the run's steps reach.
    gather: Gather
    packer: Packer
    trainer_state: Callable[[], TrainerState]
    seed: int
    answer: Answerer  # Has the model write answers, with the weights of the moment.

    def step(self) -> int:
        """How many have been taken."""
        return self.trainer_state().global_step


class Objective:
    """What a run minimises. A subclass writes `loss`, and the fields of its `Settings` become flags of the run.

    Args:
        settings: An instance of its `Settings` class, which extends `Objective.Settings`.

    Example:
        @multi_token.register_objective("plain")
        class Plain(multi_token.Objective):
            def loss(self, model, batch):
                logits = model(**batch["inputs"]).logits
                return torch.nn.functional.cross_entropy(logits, batch["labels"], reduction="sum")
    """

    Settings: ClassVar[type[base.Settings]] = base.Settings
    # The default learning rate, by how the language model learns.
    learning_rates: ClassVar[Mapping[str, float]] = {"frozen": NEW_PROJECTOR_RATE, "lora": 2e-4, "full": 2e-5}
    scores: ClassVar[Sequence[str]] = ()  # What `measure` gives besides the loss. Greater is better.
    reads_answers: ClassVar[bool] = True  # Or else a prompt ends where the model starts to write, and needs no answer.
    reads_pairs: ClassVar[bool] = False  # Each example then has a `rejected` prompt.
    reads_transcripts: ClassVar[bool] = False  # Each example then has a `transcribed` prompt.
    runs_lm: ClassVar[bool] = True  # Or else only projectors and encoders learn.
    needs_checked_rows: ClassVar[bool] = True  # Or else those of a large run are checked only as they are drawn.
    takes_steps = True  # Or else `finish` does all the learning.
    longest_answer: int | None = None  # For validation, where the rows' own answers do not tell.
    remarks: Sequence[str] = ()  # Lines for the log, and the last of them for the plot.
    columns: Collection[str] = ()  # Those of the rows that it reads.

    def __init__(self, settings: base.Settings) -> None:
        self.settings = settings

    def check_run(self, settings: TrainSettings, *, augmented: bool) -> None:
        """Raises MultiTokenError for a run that it cannot serve."""

    def fit_to_rows(self, datasets: Sequence[Conversations], processor: Processor, names: Collection[str]) -> Processor:
        """May give the modalities that learn, which are `names`, other settings. Called before the rows are checked."""
        return processor

    def usual_flags(self, learning: Sequence[Modality], given: Collection[str]) -> Mapping[str, object]:
        """Its defaults for other flags, where these modalities' encoders learn and those flags are `given`."""
        return {}

    def adjust(self, arguments: TrainingArguments) -> None:
        """May change Trainer's arguments, or refuse them."""

    def check_row(self, example: Example) -> None:
        """Raises ValueError for a row that it cannot learn from, which then counts as a bad row."""

    def setup(self, model: nn.Module, data: ObjectiveData) -> None:
        """Called before the first step. In a resumed run `load_state_dict` has been called before it."""

    def collate(self, examples: Sequence[Example], packer: Packer) -> TrainingBatch:
        """Makes a batch. An example has its `prompt`, with the media encoded, and its dataset's `row`."""
        prompts = [example.prompt for example in examples]
        labels = collation.targets(prompts)
        return {"count": len(labels), "inputs": packer.arrange(prompts), "labels": labels}

    def collate_for_validation(self, examples: Sequence[Example], packer: Packer) -> TrainingBatch:
        return self.collate(examples, packer)

    def loss(self, model: nn.Module, batch: TrainingBatch) -> Tensor:
        """A sum. The trainer divides it by the `count` of all the batches in the step."""
        raise NotImplementedError

    def measure(self, model: nn.Module, batch: TrainingBatch) -> dict[str, Tensor]:
        """What validation reports. Each is a sum, as the loss is."""
        return {"loss": self.loss(model, batch)}

    def figures(self) -> Mapping[str, float]:
        """What is logged with the loss. Every rank is asked. A name such as `panel/line` is plotted too."""
        return {}

    def finish(self, model: nn.Module, data: ObjectiveData) -> bool:
        """Called after the last step, with the weights that are kept. Returns whether it has changed them."""
        return False

    def state_dict(self) -> Mapping[str, JsonValue | Tensor]:
        """What a resumed run needs: tensors and plain values. Every save holds it."""
        return {}

    def load_state_dict(self, state: Mapping[str, JsonValue | Tensor]) -> None:
        """By default each entry becomes an attribute."""
        vars(self).update(state)


OBJECTIVES = Registry[type[Objective]]("objective", "objectives")
ObjectiveClass = TypeVar("ObjectiveClass", bound=type[Objective])


def register_objective(name: str) -> Callable[[ObjectiveClass], ObjectiveClass]:
    """A class decorator that makes an `Objective` available to `--objective`.

    Args:
        name: The objective's name. Resuming a run needs it, and loading the model does not.

    Example:
        @multi_token.register_objective("focal")
        class Focal(multi_token.Objective): ...
    """

    def register(objective: ObjectiveClass) -> ObjectiveClass:
        OBJECTIVES.add(name, objective, module=objective.__module__)
        return objective

    return register
