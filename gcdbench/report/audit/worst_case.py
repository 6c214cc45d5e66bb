"""The per-image worst case of several attacks on one defense, with or without early stopping."""

from dataclasses import dataclass, field
from functools import cached_property
from math import inf, nan
from statistics import fmean

import numpy as np
import pandas as pd

from gcdbench.storage.records import Record


@dataclass(eq=False)
class WorstCase:
    runs: pd.DataFrame
    """Rows of the results frame: one defense under one threat model, at one or more seeds."""
    _subsets: dict[tuple[bool, ...], "WorstCase"] = field(default_factory=dict, init=False)

    @property
    def budget(self) -> int:
        return self.runs.comparison_group.iloc[0].queries

    @property
    def norm(self) -> str:
        return self.runs.norm.iloc[0]

    @cached_property
    def rows(self) -> pd.DataFrame:
        """All runs' rows of attacked images. `run_index` is the run's index in the frame."""
        frames = [run.rows for run in self.runs.run]
        row_counts = list(map(len, frames))
        rows = pd.concat(frames, ignore_index=True).assign(
            run_index=self.runs.index.repeat(row_counts),
            seed=self.runs.seed.to_numpy().repeat(row_counts),
        )
        rows = rows[rows.attacked].reset_index(drop=True)
        queries = rows.queries.where(rows.success, inf)
        return rows.assign(fastest=queries.groupby([rows.seed, rows.image]).transform("min"))

    @cached_property
    def queries_to_success(self) -> pd.Series:
        """The fastest attack's queries, by seed and image; infinite if no attack succeeded."""
        return self.rows.groupby(["seed", "image"]).fastest.first().astype(float)

    @cached_property
    def images(self) -> pd.DataFrame:
        """`success` and `effort` (queries capped at the budget) by image, averaged over seeds."""
        queries = self.queries_to_success
        columns = {"success": queries < inf, "effort": queries.clip(upper=self.budget)}
        return pd.DataFrame(columns).groupby("image").mean()

    @cached_property
    def finished_mask(self) -> pd.Series:
        """For each run, whether it was never stopped before the fastest success of these runs."""
        stopped_early_mask = self.rows.stopped & (self.rows.queries < self.rows.fastest)
        return ~self.runs.index.to_series().isin(self.rows.run_index[stopped_early_mask])

    @property
    def all_finished(self) -> bool:
        return bool(self.finished_mask.all())

    @cached_property
    def skipped_attacks(self) -> set[str]:
        """The stored names of the attacks that reported that they do not apply."""
        return {name for record in self.runs.record for name in record.get("skipped", [])}

    @cached_property
    def is_stateful(self) -> bool:
        return any(record.get("refuses") for record in self.runs.record)

    @cached_property
    def fastest_rows(self) -> pd.DataFrame:
        return self.rows[self.rows.success & (self.rows.queries == self.rows.fastest)]

    @cached_property
    def win_counts(self) -> pd.Series:
        """For each attack, the number of images on which none was faster, in descending order."""
        attacks = self.fastest_rows.run_index.map(self.runs.attack)
        counts = attacks.groupby(attacks).size() / self.runs.seed.nunique()
        return counts.sort_values(ascending=False, kind="stable")

    @cached_property
    def clean_metrics(self) -> Record:
        return average_clean_metrics(self.runs)

    @property
    def robust_accuracy(self) -> float:
        """The percentage of all images that are classified correctly and resist every attack.

        An attack does not succeed on a rejection or on an unconfirmed error. So the count is capped
        at the share of the model's accuracy that the defense keeps on benign images.
        """
        group, metrics = self.runs.comparison_group.iloc[0], self.clean_metrics
        if group.targeted:  # an image that resists one class may be misclassified as another
            return nan
        robust_count = (1 - self.images.success).sum()
        if (undefended_accuracy := metrics.get("undefended_accuracy", nan)) > 0:
            max_count = len(self.images) * self._served_accuracy / undefended_accuracy
            robust_count = min(robust_count, max_count)
        return 100 * robust_count / group.samples

    @property
    def _served_accuracy(self) -> float:
        """The clean accuracy in percent, with each rejection counted as an error."""
        answered_fraction = 1 - np.nan_to_num(self.clean_metrics.get("refused", 0)) / 100
        return self.clean_metrics.get("accuracy", nan) * answered_fraction

    @cached_property
    def near_chance(self) -> bool:
        """Whether it keeps under 25% of the model's accuracy above the majority-class rate."""
        labels, metrics = self.runs.run.iloc[0].rows.label, self.clean_metrics
        chance_accuracy = 100 / max(2, labels.max() + 1)
        majority_accuracy = 100 * labels.value_counts(normalize=True).max()
        accuracy = self._served_accuracy
        accuracy_margin = metrics.get("undefended_accuracy", nan) - majority_accuracy
        return bool(
            accuracy < 1.1 * chance_accuracy
            or (accuracy_margin > 0 and accuracy < majority_accuracy + accuracy_margin / 4)
        )

    def restrict_to_shared_attacks(self, other: "WorstCase") -> "WorstCase | None":
        """Keep the runs that `other` has too. Return None if there are none.

        Attacks on stateful defenses are kept if `other` is stateless, where they would add nothing.
        """
        other_keys, other_seeds = set(other._run_keys), set(other.runs.seed)
        shared_mask = [key in other_keys for key in self._run_keys]
        keep_mask = tuple(
            is_shared
            or (
                not other.is_stateful
                and record.get("needs") in ("refusals", "pool")
                and record["seed"] in other_seeds
            )
            for is_shared, record in zip(shared_mask, self.runs.record, strict=True)
        )
        if all(keep_mask):
            return self
        if not any(shared_mask):
            return None
        if keep_mask not in self._subsets:
            self._subsets[keep_mask] = WorstCase(self.runs[list(keep_mask)])
        return self._subsets[keep_mask]

    @cached_property
    def _run_keys(self) -> list[tuple[object, ...]]:
        return list(zip(self.runs.attack, self.runs.surrogates, self.runs.seed, strict=True))


def average_clean_metrics(runs: pd.DataFrame) -> Record:
    """Average one defense's clean metrics over the seeds of its largest clean pass."""
    max_sample_count = max(metrics.get("clean_samples", 0) for metrics in runs.price)
    metrics_by_seed = {
        seed: metrics
        for seed, metrics in zip(runs.seed, runs.price, strict=True)
        if metrics.get("clean_samples") == max_sample_count
    }
    metric_names = dict.fromkeys(key for metrics in metrics_by_seed.values() for key in metrics)
    return {
        key: fmean(metrics.get(key, nan) for metrics in metrics_by_seed.values())
        for key in metric_names
    }
