"""Projectors turn an encoder's features into token embeddings. Importing this registers the built-in ones."""

from multi_token.projectors import description, mlp, native
from multi_token.projectors.base import PROJECTORS, Projector, ProjectorSettings

__all__ = ["PROJECTORS", "Projector", "ProjectorSettings", "description", "mlp", "native"]
