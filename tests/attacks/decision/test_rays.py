"""The RayS attack, on synthetic losses."""

from support.synthetic_losses import make_gray_images
from toy_models import trace_attack

from gcdbench.attacks import RayS


def test_rays_adversarial_flip_bisects_then_tests_next_block():
    def compute_margin(points, step):
        return (0.5 - points).mean((1, 2, 3)) - 0.3

    queries, s = trace_attack(RayS(), make_gray_images(1, (2, 2, 2)), compute_margin, 12)
    assert queries[:4, 0, 0, 0, 0].tolist() == [0, 0, 0.25, 0.125]
    assert 0.3 < s.high.item() < 0.301
    assert (queries[11, 0] - 0.5).sign().flatten().tolist() == [1] * 4 + [-1] * 4
