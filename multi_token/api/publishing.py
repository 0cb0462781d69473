"""Sends a checkpoint elsewhere."""

from typing import Unpack

from multi_token.api.keywords import ExportKeywords
from multi_token.api.model import Name
from multi_token.api.opening import with_checkpoint
from multi_token.api.signatures import lists_keywords
from multi_token.checkpoints import hub
from multi_token.exporting.export import export as write_export
from multi_token.exporting.trials import Export
from multi_token.settings.loading import ExportSettings, UploadSettings


@lists_keywords
def export(checkpoint: Name, output_dir: Name, **flags: Unpack[ExportKeywords]) -> Export:
    """Writes a model for another program, and checks it there. The result has its `gaps` and `warnings`, and prints.

    Args:
        checkpoint: A folder, a hub id or a zoo name.
        output_dir: An empty or new folder.
        **flags: `format` ("lm", "transformers" or "gguf"), and any other flag of `multi-token export`.

    Example:
        print(multi_token.export("runs/mine", "runs/mine-gguf", format="gguf"))
    """
    return write_export(ExportSettings.parse({**with_checkpoint(checkpoint, flags), "output_dir": output_dir}))


def upload(model_folder: Name, repo: str, *, public: bool = False, private: bool | None = None) -> list[str]:
    """Publishes a checkpoint on the model hub, and gives the names of its files.

    Args:
        model_folder: The checkpoint's folder.
        repo: The repository, as OWNER/NAME.
        public: Let anyone read it. Without this, the repository must be private.
        private: The opposite of `public`, and the default.

    Example:
        multi_token.upload("runs/mine", "me/my-model")
    """
    settings = UploadSettings.parse({"model_folder": model_folder, "repo": repo, "public": public, "private": private})
    return hub.upload(settings.model_folder, settings.repo, private=settings.is_private)
