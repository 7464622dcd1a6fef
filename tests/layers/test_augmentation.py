"""The augmentation layers in training runs, against NumPy, SciPy, Pillow and colorsys."""

import colorsys
import itertools

import numpy as np
import pytest
from PIL import Image, ImageEnhance
from scipy import ndimage

import nnwrap as nn
from nnwrap import layers as L
from nnwrap.session.programs import Programs
from nnwrap.transforms.batching import rows_are_independent
from tests.interchange.helpers import exported
from tests.layers.tools import apply
from tests.transforms import test_partition

FILLS = {"reflect": "mirror", "edge": "nearest", "constant": "grid-constant"}  # with SciPy's names


def trained(layer, x):
    return apply(layer, x, training=True)


def every_kind(**options):
    return [
        L.RandomFlip(vertical=True, **options),
        L.RandomShift(0.4, **options),
        L.RandomRotation(60, fill="constant", value=1, **options),
        L.RandomRotation(60, "nearest", **options),
        L.RandomColor(hue=0.2, **options),
        L.RandomErasing(value=[1, 0, 1], **options),
        L.RandomCrop(scale=(0.3, 1), **options),
        L.RandomCrop((4, 3), padding=1, **options),
    ]


def fill_options(fill):
    """For a layer, and for `np.pad`."""
    return ({"fill": fill, "value": 7}, {"constant_values": 7}) if fill == "constant" else ({"fill": fill}, {})


def choices(found, candidates):
    """For each image, the key of a candidate that equals it."""
    return [next(key for key, y in candidates.items() if np.array_equal(y[i], image)) for i, image in enumerate(found)]


def windows(x, margins, size, fill="edge"):
    wide = np.pad(x, [(0, 0), *zip(margins, margins, strict=True), (0, 0)], fill, **fill_options(fill)[1])
    corners = np.ndindex(wide.shape[1] - size[0] + 1, wide.shape[2] - size[1] + 1)
    return {(top, left): wide[:, top : top + size[0], left : left + size[1]] for top, left in corners}


@pytest.mark.parametrize(("options", "axes"), [({}, [(), (2,)]), ({"vertical": True}, [(), (1,), (2,), (1, 2)])])
def test_each_flip_is_as_likely(options, axes, rng):
    x = rng.integers(0, 256, (600, 3, 4, 2), "uint8")
    found = choices(trained(L.RandomFlip(**options), x), {each: np.flip(x, each) for each in axes})
    assert [found.count(each) / 600 for each in axes] == pytest.approx([1 / len(axes)] * len(axes), abs=0.06)


@pytest.mark.parametrize("fill", FILLS)
def test_shifts_and_crops_are_all_the_windows_of_a_padded_image(fill, rng):
    x, options = rng.integers(0, 256, (300, 5, 4, 2), "uint8"), fill_options(fill)[0]
    for layer, margins, size in [
        (L.RandomShift((0.5, 0.25), **options), (2, 1), (5, 4)),
        (L.RandomCrop((3, 4), **options), (0, 0), (3, 4)),
        (L.RandomCrop((6, 13), (1, 5), **options), (1, 5), (6, 13)),  # wide enough to be mirrored twice
    ]:
        found, candidates = trained(layer, x), windows(x, margins, size, fill)
        assert found.dtype == x.dtype and set(choices(found, candidates)) == set(candidates)


def test_a_crop_outside_training_is_the_centre_even_of_padding(rng):
    x = rng.random((2, 5, 4, 1), "float32")
    np.testing.assert_equal(apply(L.RandomCrop((2, 6), 1), x), np.pad(x[:, 1:3], [(0, 0), (0, 0), (1, 1), (0, 0)]))


def test_a_resized_crop_is_pillows_enlargement_of_a_box(rng):
    x = np.stack(np.broadcast_arrays(*np.indices((20, 24)), rng.random((60, 20, 24))), -1).astype("float32")
    boxes = []
    for image, y in zip(x, trained(L.RandomCrop(scale=(0.2, 0.6), ratio=(1, 2)), x), strict=True):
        (top, left), (bottom, right) = y[0, 0, :2].astype(int), y[-1, -1, :2].astype(int) + 1
        part = Image.fromarray(image[top:bottom, left:right, 2].copy())
        np.testing.assert_allclose(y[..., 2], part.resize((24, 20), Image.Resampling.BILINEAR), atol=1e-6)
        boxes.append(part.size)
    assert_spans([w * h / 480 for w, h in boxes], 0.2, 0.6)
    assert_spans([w / h for w, h in boxes], 1, 2)


def assert_spans(values, low, high):
    """Draws reach both ends of their range, give or take the rounding to whole pixels."""
    assert (min(values), max(values)) == pytest.approx((low, high), abs=0.15 * (high - low))


@pytest.mark.parametrize(("fill", "order"), list(itertools.product(FILLS, [0, 1])))
@pytest.mark.parametrize("size", [(4, 11), (1, 5)])
def test_a_rotation_is_scipys(fill, order, size, rng):
    x = rng.normal(size=(2, *size, 5 if fill == "edge" else 2))
    layer = L.RandomRotation((71, 71), ["nearest", "bilinear"][order], **fill_options(fill)[0])
    expected = ndimage.rotate(x, 71, (1, 2), reshape=False, order=order, mode=FILLS[fill], cval=7)
    np.testing.assert_allclose(trained(layer, x), expected, atol=1e-12)


def test_each_image_turns_by_an_angle_of_its_own():
    y = trained(L.RandomRotation(40), np.broadcast_to(np.arange(5.0)[:, None], (200, 5, 5, 1)))[..., 0]
    assert_spans(np.degrees(np.arcsin(y[:, 3, 2] - y[:, 2, 2])), -40, 40)


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
@pytest.mark.parametrize("channels", [1, 3])
def test_colours_are_pillows(name, channels, rng):
    x = rng.integers(0, 256, (30, 6, 5, channels), "uint8")
    enhancer = getattr(ImageEnhance, "Color" if name == "saturation" else name.title())
    layer = L.RandomColor(**{"brightness": 0, "contrast": 0, "saturation": 0, name: 0.5})
    factors = []
    for image, y in zip(x.squeeze(), trained(layer, x).squeeze(), strict=True):
        enhance = enhancer(Image.fromarray(image)).enhance
        origin, unclipped = np.asarray(enhance(0), float), (y > 0) & (y < 255)
        before, after = (image - origin)[unclipped], (y - origin)[unclipped]
        factors.append(before @ after / (before @ before) if before.any() else 1)
        # Pillow rounds the grey, and rounds the result down.
        np.testing.assert_allclose(y.astype(int), enhance(factors[-1]), atol=1)
    assert_spans(factors, *((1, 1) if (name, channels) == ("saturation", 1) else (0.5, 1.5)))


def test_a_change_of_hue_is_that_of_hsv(rng):
    x = rng.random((60, 3, 4, 3))
    x[:, 2] = [[0, 0, 0], [0.5, 0.5, 0.5], [1, 0, 0], [0, 1, 1]]
    turns = []
    for image, y in zip(x, trained(L.RandomColor(0, 0, 0, hue=0.45), x), strict=True):
        before = [colorsys.rgb_to_hsv(*pixel) for pixel in image.reshape(-1, 3)]
        turns.append((colorsys.rgb_to_hsv(*y[0, 0])[0] - before[0][0] + 0.5) % 1 - 0.5)
        expected = [colorsys.hsv_to_rgb((hue + turns[-1]) % 1, *rest) for hue, *rest in before]
        np.testing.assert_allclose(y.reshape(-1, 3), expected, atol=1e-12)
    assert_spans(turns, -0.45, 0.45)


def test_colours_follow_their_value_range_and_refuse_values_far_outside_it(rng):
    x, inputs = rng.random((4, 3, 3, 3)), nn.Input((None, 3, 3, 3), dtype="float64")
    with nn.Namespace():
        expected = trained(L.RandomColor(hue=0.1), x)
    with nn.Namespace():
        np.testing.assert_allclose(trained(L.RandomColor(hue=0.1, value_range=(-1, 1)), x * 2 - 1), expected * 2 - 1)
    y, session = L.RandomColor()(inputs), nn.Session("numpy")
    assert session.run(y, {inputs: x * 1.1}, training=True).max() <= 1
    for wrong in (x * 255, x * 2 - 1):
        np.testing.assert_equal(session.run(y, {inputs: wrong}), wrong)
        with pytest.raises(nn.Error, match=r"RandomColor: .*far outside 0 to 1.*value_range"):
            session.run(y, {inputs: wrong}, training=True)


def test_erasing_paints_one_rectangle():
    found = trained(L.RandomErasing(0.7, (0.1, 0.4), (1, 3), [1, 2]), np.zeros((300, 30, 40, 2), "uint8"))
    boxes = [ndimage.find_objects(y[..., 0]) for y in found]
    for y, [box] in ((y, box) for y, box in zip(found, boxes, strict=True) if box):
        assert (y[box] == [1, 2]).all() and y.sum() == y[box].sum()
    rows, columns = np.transpose([[(part.start, part.stop) for part in each[0]] for each in boxes if each], (1, 0, 2))
    height, width = np.diff(rows), np.diff(columns)
    assert len(rows) / 300 == pytest.approx(0.7, abs=0.08)
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (0, 30, 0, 40)
    assert_spans((height * width / 1200).ravel(), 0.1, 0.4)
    assert_spans((width / height).ravel(), 1, 3)


def test_gradients_through_blends_and_colours_are_finite_differences(rng):
    x, inputs = rng.random((3, 5, 6, 3)), nn.Input((3, 5, 6, 3), dtype="float64")
    total, step = nn.ops.reduce_sum(L.Block(every_kind())(inputs) ** 2), 1e-7 * rng.normal(size=x.shape)
    slope = nn.Session("numpy", 0).run(nn.ops.gradients(total, inputs), {inputs: x}, training=True)
    low, high = (nn.Session("numpy", 0).run(total, {inputs: at}, training=True) for at in (x - step, x + step))
    assert np.sum(slope * step) == pytest.approx((high - low) / 2, rel=1e-5, abs=0) != 0


def outputs_of(x, backend="numpy", shape=None, **options):
    """What each kind of layer makes of `x` in a first training run."""
    with nn.Namespace():
        inputs = nn.Input(shape or x.shape, dtype=x.dtype)
        outputs = [layer(inputs) for layer in every_kind(**options)]
        return nn.Session(backend, seed=0).run(outputs, {inputs: x}, training=True)


def test_bytes_give_the_rounded_results_of_floats_on_every_backend(backend, rng):
    x = rng.integers(0, 256, (4, 5, 6, 3), "uint8")
    with nn.Namespace():
        inputs, layers = nn.Input(x.shape, dtype="float64"), every_kind()
        layers[4].value_range = (0, 255)
        expected = nn.Session("numpy", 0).run([layer(inputs) for layer in layers], {inputs: x}, training=True)
    for found, wanted in zip(outputs_of(x, backend), expected, strict=True):
        assert found.dtype == "uint8"
        np.testing.assert_allclose(found, wanted, rtol=0, atol=0.501)


def test_a_draw_depends_on_neither_the_batch_the_format_nor_what_is_known(rng):
    x = rng.random((5, 5, 6, 3))
    few = outputs_of(x[:2].transpose(0, 3, 1, 2), shape=(None, 3, None, None), data_format="NCHW")
    for found, expected in zip(few, outputs_of(x), strict=True):
        np.testing.assert_allclose(found.transpose(0, 2, 3, 1), expected[:2], atol=1e-12)


def test_workers_keep_their_own_images_and_pad_sizes_that_vary(monkeypatch):
    images = nn.Input((None, None, None, 3))
    assert rows_are_independent([images], [layer(images) for layer in every_kind()], training=True)

    def model(x):
        layers = [L.RandomFlip(vertical=True), L.RandomRotation(60), L.RandomCrop(scale=(0.3, 1)), L.Dense(1)]
        return L.Block(layers)(x[..., None])

    monkeypatch.setitem(test_partition.MODELS, "augmented", model)
    monkeypatch.setattr(Programs, "_unshared", None)  # no size may need a program of its own
    rows, lengths = [3] * 3, [3, 4, 7]
    alone = test_partition.run("augmented", rows, lengths=lengths)
    for found, expected in zip(test_partition.shared("augmented", rows, 2, lengths)[1][1], alone, strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-8)


def test_an_onnx_file_only_takes_the_centre(rng, tmp_path):
    net = nn.Network(nn.models.Sequential(every_kind(), (None, None, None, 3)), backend="numpy")
    session, x = exported(net, tmp_path), rng.normal(size=(2, 7, 6, 3)).astype("float32")
    np.testing.assert_equal(session.run(None, {session.get_inputs()[0].name: x})[0], x[:, 1:5, 1:4])


def test_a_saved_network_resumes_exactly(rng, tmp_path):
    model = nn.models.Sequential([*every_kind(), L.Flatten(), L.Dense(1)], (None, 5, 6, 3))
    net = nn.Network(model, backend="numpy", seed=0, cost="MSE", optimizer={"SGD": {"learning_rate": 0}})
    batch = rng.random((3, 5, 6, 3)), np.ones((3, 1))
    first = net.train_step(*batch)
    net.save(tmp_path / "net.h5")
    later, loaded = [net.train_step(*batch) for _ in range(2)], nn.load(tmp_path / "net.h5", backend="numpy")
    assert [loaded.train_step(*batch) for _ in range(2)] == later and first != later[0] != later[1]


@pytest.mark.parametrize("training", [False, True])
def test_a_crop_that_turns_out_too_large_fails_the_run(training):
    y = L.RandomCrop(4)(x := nn.Input((None, None, None, 1)))
    with pytest.raises(nn.Error, match="RandomCrop: a crop of size 4 does not fit"):
        nn.Session("numpy").run(y, {x: np.ones((1, 5, 3, 1))}, training=training)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L.RandomFlip()(nn.Input((None, 5, 5))), "Grey ones need 1 channel"),
        (lambda: L.RandomFlip(False), "at least one of"),
        (L.RandomCrop, "needs a size, padding or scale"),
        (lambda: L.RandomCrop(8, 1), r"does not fit in the images, whose size is \(5, 5\)"),
        (lambda: L.RandomCrop(3, 1, (0.5, 1)), "not both"),
        (lambda: L.RandomCrop(3, ratio=(1, 2)), "only used with scale"),
        (lambda: L.RandomCrop(3, scale=(1, 0.5)), "low <= high"),
        (lambda: L.RandomShift(value=1), "only used with fill: constant"),
        (lambda: L.RandomShift(fill="constant", value=0.5), "whole number from 0 to 255"),
        (lambda: L.RandomRotation((10, -10)), "low <= high"),
        (L.RandomColor, "expected 3 channels"),
        (lambda: L.RandomColor()(nn.Input((None, 5, 5, 3), dtype="int32")), "need a value_range"),
        (lambda: L.RandomColor(value_range=(1, 1)), "must differ"),
        (lambda: L.RandomErasing(ratio=(0, 1)), "0 < low"),
        (lambda: L.RandomErasing(value=[1, 2]), "number of channels is 4"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(nn.Error, match=message):
        make()(nn.Input((None, 5, 5, 4), dtype="uint8"))
