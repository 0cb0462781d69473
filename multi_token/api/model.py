"""The model that `create` and `load` return."""

from collections.abc import Mapping
from pathlib import Path
from typing import Unpack

import torch
from transformers import PreTrainedTokenizerBase

from multi_token.api.keywords import AnswerKeywords, Name
from multi_token.api.signatures import lists_keywords
from multi_token.checkpoints.write import save_model
from multi_token.data.collator import Collator
from multi_token.data.sources import Rows
from multi_token.errors import MultiTokenError
from multi_token.evaluation.predict import predict_rows
from multi_token.evaluation.predictions import Prediction
from multi_token.inference.completion import Stream
from multi_token.inference.frontend import frontend_of
from multi_token.inputs.conversation import Conversation
from multi_token.inputs.messages import parse_conversation
from multi_token.loading.builder import DescribedModel
from multi_token.modalities.base import Modality
from multi_token.settings.base import parse_all
from multi_token.settings.data import PredictSettings
from multi_token.settings.sampling import SamplingOptions

Messages = str | list[dict[str, object]]


class Model(DescribedModel):
    """A language model with senses, as `create` and `load` return it. It is a torch module.

    `lm` is the stock model, under peft's wrapper if it has an adapter, and `projectors` has one module a modality.

    Example:
        model = multi_token.load("smol-omni")
        print(model)  # What it takes, and what learns.
    """

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The language model's tokenizer.

        Example:
            model.tokenizer.batch_decode(model.generate(**model.prepare(questions)))
        """
        return self.processor.prompt_builder.tokenizer

    @property
    def modalities(self) -> dict[str, Modality]:
        """Each modality, by its name.

        Example:
            model.modalities["image"].settings.placeholder
        """
        return self.processor.modalities

    @property
    def prepare(self) -> Collator:
        return Collator(self.processor)

    prepare.__doc__ = Collator.__doc__

    def chat(self, messages: Messages, **media_and_options: object) -> str:
        """Answers a question or a conversation.

        Args:
            messages: A text, or a list of {"role": ..., "content": ...} that ends with the user's turn.
            **media_and_options: A list of items under each data key, such as `images`, and any sampling option:
                `max_new_tokens`, `temperature`, `top_p`, `stop`, `seed`, `response_format` and the rest.

        Example:
            model.chat("<image> What is this?", images=["photo.jpg"], max_new_tokens=30)
        """
        turns, options = self._read_question(messages, media_and_options)
        frontend = frontend_of(self)
        frontend.engine.run([completion := frontend.ask(turns, options)])
        return completion.text

    def stream(self, messages: Messages, **media_and_options: object) -> Stream:
        """The answer that `chat` gives, in pieces as they come. Afterwards it has a `finish_reason`.

        Args:
            messages, **media_and_options: As for `chat`.

        Example:
            for piece in model.stream("<image> What is this?", images=["photo.jpg"]):
                print(piece, end="")
        """
        turns, options = self._read_question(messages, media_and_options)
        frontend = frontend_of(self)
        completion = frontend.ask(turns, options)
        return Stream(completion, frontend.engine.updates([completion]))

    @lists_keywords
    def predict(self, rows: Rows, **options: Unpack[AnswerKeywords]) -> list[Prediction]:
        """Answers every row, in order. Each has a `text`, a `finish_reason` and, with choices, their `probabilities`.

        Args:
            rows: As for `train`, or a plain folder of media. They need no answers, and a last one is left out.
            **options: `choices`, `batch_size`, any sampling option, and how rows are read, such as `prompt`.

        Example:
            [answer.text for answer in model.predict([{"image": "a.jpg"}], prompt="What is this?")]
        """
        settings, sampling = parse_all(options, PredictSettings, SamplingOptions)
        return predict_rows(frontend_of(self), rows, settings, sampling)

    def save_pretrained(self, save_directory: Name, *, state_dict: object = None, is_main_process: bool = True) -> None:
        """Writes a checkpoint that `load` opens, with all that has changed in the model. It is whole, or this raises.

        Args:
            save_directory: A folder. An earlier checkpoint in it is replaced, and no other file.
            state_dict: For transformers' Trainer, which passes None unless it has sharded the model.
            is_main_process: With False nothing is written.

        Example:
            model.save_pretrained("runs/mine")
        """
        if state_dict is not None:
            raise MultiTokenError("A sharded model cannot be saved this way. Train it with multi_token.train.")
        if is_main_process:
            save_model(self, Path(save_directory).expanduser())

    def __repr__(self) -> str:
        def learning(module: torch.nn.Module) -> str:
            count = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
            return f"{count:,} parameters learn" if count else "frozen"

        adapter = " with LoRA" if self.has_adapter else ""
        lines = [f"LM: {self.base_name}{adapter}, {self.precision.bits} bits on {self.device}, {learning(self.lm)}"]
        for name, projector in self.named_projectors().items():
            current = self.modalities[name].settings
            tuned = self.processor.encoders[name]
            encoder = (
                f"{current.encoder or 'its encoder'} ({learning(tuned)}), " if current.encoder or tuned.tuning else ""
            )
            lines.append(
                f"{name}: takes {current.placeholder} with {current.data_key}=[...]; "
                f"{encoder}{current.projector} projector, {learning(projector)}"
            )
        return "Model(\n" + "".join(f"  {line}\n" for line in lines) + ")"

    def _read_question(self, messages: Messages, given: Mapping[str, object]) -> tuple[Conversation, SamplingOptions]:
        keys = [modality.settings.data_key for modality in self.modalities.values()]
        options = {name: value for name, value in given.items() if name not in keys}
        sampling = SamplingOptions.parse(options, where=f"chat takes sampling options and {', '.join(keys)}")
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return parse_conversation({**given, "messages": turns}, self.modalities), sampling
