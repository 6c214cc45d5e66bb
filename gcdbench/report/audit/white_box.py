"""The white-box reference of an audit: how often the undefended model can be fooled at all."""

from dataclasses import dataclass
from math import nan

import pandas as pd

from gcdbench.storage.rows import compute_rate_interval

NOT_RUN_REASON = "it has not been run"
MAX_MISSED_FRACTION = 0.1
MAX_MISSED_COUNT = 2


@dataclass(frozen=True)
class Reference:
    """Rates are in percent of the attacked images, and NaN without a reference."""

    asr: float = nan
    asr_low: float = nan
    asr_high: float = nan
    fooled_count: float = 0
    missed_count: float = 0
    """The fooled images on which only a black-box attack succeeded."""
    missing_reason: str = ""
    """Why there is no reference; empty if there is one."""

    @property
    def has_masked_gradients(self) -> bool:
        """Whether APGD missed so many images that the true rate may be far higher."""
        return self.missed_count > max(MAX_MISSED_COUNT, MAX_MISSED_FRACTION * self.fooled_count)


def compute_reference(runs: pd.DataFrame) -> Reference:
    """Return the reference of one audit's rows of the results frame, averaged over seeds."""
    counts, missing_reason = [], NOT_RUN_REASON
    for _, seed_runs in runs.groupby("seed"):
        if not (record := next(filter(None, (run.white_box for run in seed_runs.run)), None)):
            continue
        missing_reason = record.skipped or missing_reason
        rows, outcomes = seed_runs.run.iloc[0].rows, record.outcomes_by_index
        attacked_indices = set(rows.image[rows.attacked])
        if not attacked_indices or not attacked_indices <= outcomes.keys():
            continue
        # A run from outside the audit command joins the verdict, but has not raised the record.
        missed_indices = {
            index
            for run in seed_runs.run[seed_runs.undefended]
            for index in run.rows.image[run.rows.success]
            if outcomes.get(index) == "robust"
        } | {index for index in attacked_indices if outcomes[index] == "black_box"}
        robust_indices = {index for index in attacked_indices if outcomes[index] == "robust"}
        fooled_count = len(attacked_indices - (robust_indices - missed_indices))
        counts.append((fooled_count, len(missed_indices), len(attacked_indices)))
    if not counts:
        return Reference(missing_reason=missing_reason)
    fooled_count, missed_count, attacked_count = pd.DataFrame(counts).mean()
    rates = compute_rate_interval(fooled_count, attacked_count)
    return Reference(rates["asr"], rates["asr_low"], rates["asr_high"], fooled_count, missed_count)
