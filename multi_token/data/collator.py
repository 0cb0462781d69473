"""Rows to a batch, for a loop or a trainer that is not ours."""

from multi_token.data.dataset import Conversations
from multi_token.data.sources import Rows
from multi_token.errors import MultiTokenError
from multi_token.inputs.collation import Batch, pad_left, pad_with_labels
from multi_token.inputs.processor import Processor
from multi_token.settings.data import DataSettings


class Collator:
    """Makes a batch from rows. It pickles without the model, so it can be a loader's `collate_fn`.

    Where the rows end in an answer the batch has labels, and `model(**batch).loss` is their loss. Otherwise it is
    ready for `model.generate(**batch)`. It is a dictionary of plain data, with a method `to(device)`. A row with
    several answers, or one that its chat template makes us split, takes several rows of the batch.

    Args:
        rows: A list of dictionaries in any row form, a `datasets.Dataset`, or whatever `--dataset_path` takes.
        **options: For plain tables: `prompt`, `media_column`, `answer_column`; also `media_root` and the like.

    Example:
        model(**model.prepare(rows).to(model.device)).loss.backward()
        loader = DataLoader(rows, batch_size=8, collate_fn=model.prepare, num_workers=2)
    """

    def __init__(self, processor: Processor) -> None:
        self.processor = processor.without_weights()

    def __call__(self, rows: Rows, **options: object) -> Batch:
        if isinstance(rows, list) and rows and all(isinstance(row, dict) and not row for row in rows):
            raise MultiTokenError("The rows are empty. With transformers' Trainer, set remove_unused_columns=False.")
        data = Conversations(rows, self.processor, DataSettings.parse(options), usual_splits=(), need_answers=False)
        parsed = [(record, data.parse(record)) for record in data.records()]
        if not parsed:
            raise MultiTokenError(f"{data.source.name} has no rows.")
        questions = [record.place for record, turns in parsed if turns[-1].role != "assistant"]
        if not questions:
            return pad_with_labels(
                [example.prompt for record, _ in parsed for group in data.examples(record) for example in group]
            )
        if len(questions) < len(parsed):
            raise MultiTokenError(
                f"{data.source.name}, {questions[0]}: It does not end in an answer, and other rows do."
            )
        return pad_left([data.prompt(record, turns) for record, turns in parsed])
