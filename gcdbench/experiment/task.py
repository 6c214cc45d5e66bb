"""The settings of one cell of a sweep. configs/config.yaml explains each."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from gcdbench.attacks import Attack
from gcdbench.data.images import Indices
from gcdbench.data.sources import DataSource
from gcdbench.defenses import Defense
from gcdbench.engine.trial import Bits, ProtocolName, Trial
from gcdbench.models.sources import ModelSource
from gcdbench.settings import Count, ExpandedPath, Seed, Settings


class Task(Settings):
    """One result to compute. Its model and images are passed separately, as `Resources`."""

    defense: Defense
    attack: Attack | None
    samples: Count
    queries: Count
    seed: Seed
    targeted: bool
    bits: Bits | None
    protocol: ProtocolName = "strict"
    race: bool
    white_box: bool = True
    rerun: bool
    reuse: bool = False
    clean_samples: Count | None
    results_dir: ExpandedPath
    angles: bool | list[Annotated[int, Field(ge=0)]] = False
    allow_chance: bool = False
    save_adversarial: bool = False
    shard: Annotated[int, Field(ge=0)] = 0
    shards: Count = 1
    suite: dict[str, list[str]] | None = None
    """The attack list of the audit that the task belongs to; None outside an audit."""
    baselines: list[str] = Field(default_factory=list)
    """The defenses that the command adds. If there are any, it may use shipped results."""
    names: dict[str, str]
    """The config names of the dataset, model, defense and attack."""
    about: dict[str, str] = Field(default_factory=dict)
    """The first comment of each of those configs."""
    changes: dict[str, str] = Field(default_factory=dict)
    """The command line's overrides of each of those configs."""
    sources: dict[str, str] = Field(default_factory=dict)
    """The names of the checkpoint file and of the image directory."""

    @model_validator(mode="after")
    def _check_shard(self) -> Self:
        if self.shard >= self.shards:
            raise ValueError(f"shard={self.shard} must be below shards={self.shards}")
        return self

    @model_validator(mode="after")
    def _check_protocol(self) -> Self:
        if self.protocol == "paper" and (self.race or self.suite):
            raise ValueError(
                "protocol=paper undercounts successes, so an audit or race=true cannot use it. "
                "Set protocol=strict"
            )
        return self

    @property
    def indices(self) -> Indices:
        """The image indices of this shard."""
        return np.arange(self.shard, self.samples, self.shards)

    @property
    def trial(self) -> Trial:
        return Trial(**{key: getattr(self, key) for key in Trial.model_fields})


class Job(Task):
    """A task with the sources of its model and images."""

    dataset: DataSource
    model: ModelSource
    surrogates: dict[str, ModelSource]
    public_model: str
    precision: Literal["float64", "float32", "bfloat16", "float16", "mixed"] | None
    device: str
    batch_size: Count | None
    fast: bool
    data_root: ExpandedPath | None
