"""Row selection in attack states."""

import numpy as np
import torch
from support.synthetic_losses import start_attack

from gcdbench.attacks import NormAttack, SignHunter


class UndeclaredStateAttack(NormAttack):
    def start(self, s):
        s.row_indices = torch.arange(len(s.clean))
        s.color_matrix, s.table, s.rate = torch.eye(3), torch.arange(7), torch.tensor(0.5)

    def ask(self, s):
        s.doubled_indices = s.row_indices * 2
        return s.clean


def test_select_rows_undeclared_tensors_selects_only_per_image_ones():
    s = start_attack(UndeclaredStateAttack())
    UndeclaredStateAttack().ask(s)
    s.select_rows(np.array([0, 2]))
    assert (s.row_indices.tolist(), s.doubled_indices.tolist()) == ([0, 2], [0, 4])
    assert (s.color_matrix.shape, s.table.shape, s.rate.shape) == ((3, 3), (7,), ())


def test_create_state_declared_tensors_calls_start_once():
    batch_sizes = []

    class InstrumentedAttack(SignHunter):
        def start(self, s):
            batch_sizes.append(len(s.clean))
            super().start(s)

    start_attack(InstrumentedAttack())
    assert batch_sizes == [3]
