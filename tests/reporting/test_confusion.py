"""Pictures of confusion matrices."""

import matplotlib.figure
import numpy as np
import pytest

from nnwrap.errors import FeedError
from nnwrap.reporting import plot_confusion


@pytest.fixture
def drawn(monkeypatch, tmp_path):
    """Draws a matrix, and gives its axes."""
    figures, save = [], matplotlib.figure.Figure.savefig
    monkeypatch.setattr(matplotlib.figure.Figure, "savefig", lambda *a, **k: (figures.append(a[0]), save(*a, **k)))

    def draw(matrix, names):
        plot_confusion(matrix, names, tmp_path / "a.svg")
        return figures[-1].axes[0]

    return draw


def test_shares_counts_and_odd_names(drawn):
    axes = drawn([[3, 1, 0], [0, 0, 0], [0.5, 0, 1.5]], ["$\\a_$", "two\nlines", "w" * 500])
    np.testing.assert_equal(axes.images[0].get_array().filled(-1), [[0.75, 0.25, 0], [-1] * 3, [0.25, 0, 0.75]])
    counts = {text.get_position(): text.get_text() for text in axes.texts}
    assert counts == {(0, 0): "3", (1, 0): "1", (0, 2): "0.5", (2, 2): "1.5"}
    assert [label.get_text() for label in axes.get_yticklabels()][:2] == ["$\\a_$", "two\\nlines"]
    for each in axes.figure.axes:
        box = each.get_tightbbox()
        assert axes.figure.bbox.contains(*box.min) and axes.figure.bbox.contains(*box.max)


def test_a_thousand_classes_have_few_texts(drawn):
    axes = drawn(np.eye(1000, dtype=int), None)
    assert not axes.texts and len(axes.get_xticks()) < 80


@pytest.mark.parametrize(
    ("matrix", "names", "message"),
    [
        (np.broadcast_to(1, (1001, 1001)), None, "1,001 classes, and the limit"),
        ([[1, 2]], None, "a row and a column"),
        ([], None, "empty"),
        ([[-1]], None, "counts"),
        ([[np.nan]], None, "nan"),
        ([[1]], ["a", "b"], "2 names"),
        ([[1]], "a", "must be a list"),
    ],
)
def test_refusals(matrix, names, message, tmp_path):
    with pytest.raises(FeedError, match=message):
        plot_confusion(matrix, names, tmp_path / "a.png")
