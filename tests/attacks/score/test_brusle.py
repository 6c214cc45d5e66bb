"""The BruSLe attack, on synthetic losses."""

from support.synthetic_losses import count_changed_pixels, make_gray_images
from toy_models import trace_attack

from gcdbench.attacks import BruSLe


def test_brusle_after_initialization_swaps_one_binary_pixel():
    losses = [0, 1, 2, 9, 3, 4, 5, 6, 7, 8] + [0] * 20
    queries, s = trace_attack(BruSLe(k=4), make_gray_images(), lambda _, step: losses[step], 30)
    assert (count_changed_pixels(queries, make_gray_images()) == 4).all()
    assert set(queries.unique().tolist()) == {0, 0.5, 1}
    assert (count_changed_pixels(queries[10:], queries[3]) == 2).all()
    assert (s.failed_removal_counts.sum(1) == 20).all()
    assert (s.trial_counts.sum(1) == 10 * 4 + 20 * 5).all()


def test_brusle_sparse_loss_selects_relevant_pixels():
    def compute_loss(points, step):
        return (points[:, :, 0, :2] != 0.5).any(1).sum(1)

    _, s = trace_attack(BruSLe(k=2), make_gray_images(8, (3, 4, 4)), compute_loss, 150)
    assert s.best_pixels.sort(1).values.tolist() == [[0, 1]] * 8
