"""The Ruler attack, on synthetic losses."""

from support.synthetic_losses import EPS, build_logits, compute_true_loss, measure_best_loss

from gcdbench.attacks import Ruler, Weave


def test_ruler_sawtooth_loss_outperforms_wrapped_search():
    def serve_sawtooth_logits(points, step):
        margin = 20 * (0.8 - compute_true_loss(points))
        return build_logits(-margin.sign() * (10 * (margin.abs() / 5).floor() + 5.1 - margin.abs()))

    search = Weave(eps=EPS)
    assert measure_best_loss(search, serve_sawtooth_logits, 400) < 0.4
    assert (
        measure_best_loss(Ruler(attack=search), serve_sawtooth_logits, 400) > 0.6
    )  # 0.67 to 0.86 by seed
