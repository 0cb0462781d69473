"""All that is decided about a run before its first step."""

from dataclasses import dataclass

from multi_token.loading.description import ModelDescription
from multi_token.training.identity import Identity
from multi_token.training.job import Job
from multi_token.training.plan import Plan
from multi_token.training.rates import LearningRates
from multi_token.training.run_data import RunData
from multi_token.training.run_folder import RunFolder
from multi_token.training.selection import Selection


@dataclass(frozen=True)
class Run:
    job: Job
    plan: Plan
    data: RunData
    outcome: ModelDescription  # Of the model that its checkpoints hold.
    identity: Identity
    rates: LearningRates
    selection: Selection
    folder: RunFolder
