"""Texts with their padding masks, and folders of images."""

import numpy as np
import pandas as pd
import pytest
import tokenizers
from PIL import Image

import nnwrap as nn
from nnwrap import layers as L
from nnwrap.data.batches import Batches
from nnwrap.data.features import decoding
from nnwrap.errors import ConfigError, FeedError

EMBEDDING = "Embedding: {n_tokens: {n_tokens}, size: 4}"
POOLED = f"[{EMBEDDING}, GlobalAveragePool, Dense: {{n_nodes: {{n_outputs}}}}]"
TEXT = "{target: label, features: {review: Text}}"
STEPS = [
    lambda: L.Conv1D(4, 3, padding="same"),
    lambda: L.Conv1D(4, 2, strides=2),
    lambda: L.Conv1D(4, 2, padding="causal", dilation=2),
    lambda: L.MaxPool1D(2, padding="same"),
    lambda: L.AveragePool1D(3, 1, padding=1),
    lambda: L.Residual([L.LayerNormalization(), L.MultiHeadAttention(2)]),
    lambda: L.GRU(2, direction="both", return_sequences=True),
]


@pytest.fixture
def reviews(rng):
    words = [" ".join(rng.choice(["a", "b", "c"], rng.integers(0, 40))) for _ in range(200)]
    return pd.DataFrame(
        {
            "review": [f"{text} {'Good!' if i % 2 else 'bad'}" for i, text in enumerate(words)],
            "label": ["no", "yes"] * 100,
        }
    )


@pytest.mark.parametrize("seed", range(12))
def test_padding_never_changes_a_result(seed):
    rng = np.random.default_rng(seed)
    last = [L.GlobalAveragePool, L.GlobalMaxPool, lambda: L.LSTM(3)][seed % 3]
    ids = nn.Input((None, None), "ids", "int64", padding_id=9)
    model = nn.models.Sequential([L.Embedding(10, 4), *(step() for step in rng.choice(STEPS, 3)), last()], ids)
    net = nn.Network(model, backend="numpy", seed=0)
    net.set_parameters({name: rng.normal(size=x.shape) for name, x in net.get_parameters().items()})
    rows = [rng.integers(0, 9, n) for n in (9, 12, 15)]
    padded = np.array([np.pad(row, (0, 17 - len(row)), constant_values=9) for row in rows])
    expected = np.concatenate([net.predict(row[None]) for row in rows])
    np.testing.assert_allclose(net.predict(padded), expected, atol=1e-4)
    np.testing.assert_allclose(net.trace(padded).numpy(), expected, atol=1e-4)
    again = nn.Input(padded.shape, dtype="int64")
    np.testing.assert_allclose(net.session.run(model(again), {again: padded}), expected, atol=1e-4)


def test_each_of_two_texts_has_its_own_mask(rng):
    a, b = (nn.Input((None, None), name, "int64", padding_id=0) for name in "ab")
    embed, attend, pool = L.Embedding(9, 4), L.MultiHeadAttention(2), L.GlobalAveragePool()
    run = nn.Session("numpy", 0).function([a, b], pool(attend(embed(a), embed(b))) + pool(embed(b)))
    np.testing.assert_allclose(run([[1, 2, 0]], [[3, 0, 0, 0]]), run([[1, 2]], [[3]]), atol=1e-6)
    with pytest.raises(ConfigError, match="Give this layer a `mask`"):
        pool(nn.ops.concat([embed(a), embed(b)], 1))
    with pytest.raises(ConfigError, match="Write `padding: 1`"):
        L.Conv1D(2, 3, 2, "same")(embed(a))


def test_a_vocabulary_is_learned(make):
    table = {"review": ["The cat, the CAT!", "猫犬 dog, it's", "猫", None], "label": list("abab")}
    net = make("{target: label, features: {review: {Text: {max_length: 5}}}}", table, POOLED)
    assert net.encoding.features["review"].vocabulary == [",", "cat", "the", "猫"]
    assert net.encode(["cat THE bird", "", "the " * 9])["review"].tolist() == [
        [3, 4, 1, 0, 0],
        [1, 0, 0, 0, 0],
        [4] * 5,
    ]
    letters = make(
        "{target: label, features: {review: {Text: {unit: characters, max_length: 4, fixed_length: true}}}}",
        table,
        f"[{EMBEDDING}, Flatten, Dense: {{n_nodes: 2}}]",
    )
    assert letters.encoding.features["review"].vocabulary == ["\N{OPEN BOX}", "猫"]
    assert letters.encode(["猫 t"])["review"].tolist() == [[3, 2, 1, 0]] and letters.predict(["t"]).shape == (1, 2)


def test_a_given_tokenizer_is_saved_with_the_model(make, reviews, tmp_path):
    words = ["[UNK]", "[PAD]", "Go", "##od", "!", "a"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece({word: i for i, word in enumerate(words)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(words[:2])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    make("{target: label, features: {review: {Text: {tokenizer: .}}}}", reviews, POOLED).save(tmp_path / "a.h5")
    (tmp_path / "tokenizer.json").unlink()
    ids = nn.load(tmp_path / "a.h5", "numpy").encode(["a Good! b", "[PAD] a"])["review"]
    assert ids.tolist() == [[5, 2, 3, 4, 0, 1, 1, 1], [0, 0, 0, 5, 1, 1, 1, 1]]


def test_texts_of_like_length_are_batched_and_predicted_in_order(make, reviews):
    sees_padding = "Conv1D: {n_filters: 8, filter_size: 11}, Anonymous: {exp: 'x[:, -1]'}, Dense: {n_nodes: 2}"
    net = make(TEXT, reviews, f"[{EMBEDDING}, {sees_padding}]")
    table = net.tables.for_scoring(reviews, None, None)
    order = Batches(table, 8, [0], by_length=True).order()
    assert sorted(order) == list(range(200))
    assert table.lengths[order].reshape(-1, 8).max(1).sum() * 8 < 1.05 * table.lengths.sum()
    alone = np.concatenate([net.predict([text]) for text in reviews.review[:20]])
    np.testing.assert_allclose(net.predict(reviews)[:20], alone, atol=1e-6)


def _pixels(rng, height=6, width=8):
    return rng.integers(0, 256, (height, width, 3), np.uint8)


def test_images_of_any_mode_come_upright(tmp_path, rng):
    pixels = _pixels(rng)
    grey, opaque = pixels[..., 0], np.dstack([pixels, np.full((6, 8), 255, np.uint8)])
    opaque[0, 0, 3] = 0
    on_white = pixels.copy()
    on_white[0, 0] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    palette = Image.fromarray(pixels).quantize(48)
    cases = {
        "a.png": (Image.fromarray(np.rot90(pixels)), pixels),
        "b.png": (Image.fromarray(opaque), on_white),
        "c.png": (Image.fromarray(grey.astype(np.uint16) * 257), np.dstack([grey] * 3)),
        "d.tif": (Image.fromarray(pixels).convert("CMYK"), pixels),
        "e.gif": (palette, palette.convert("RGB")),
        "f.tif": (Image.fromarray(grey.astype(np.float32) / 255), np.dstack([grey] * 3)),
    }
    for name, (image, expected) in cases.items():
        image.save(tmp_path / name, **({"exif": exif} if name == "a.png" else {}))
        np.testing.assert_array_equal(
            decoding.decoded(tmp_path / name, (6, 8, 3), "crop", None, "bilinear"), expected, name
        )
    ramp = np.broadcast_to(np.arange(0, 256, 2, dtype=np.uint8), (64, 128))
    Image.fromarray(np.rot90(ramp)).save(tmp_path / "g.jpg", exif=exif, quality=95)
    np.testing.assert_allclose(
        decoding.decoded(tmp_path / "g.jpg", (8, 8, 1), "crop", None, "bilinear")[4, :, 0],
        np.arange(71, 192, 16),
        atol=3,
    )
    assert not decoding.decoded(tmp_path / "g.jpg", (8, 8, 1), "pad", None, "bilinear")[:2].any()


@pytest.fixture
def folder(tmp_path, rng):
    for label, channel in (("red", 0), ("blue", 2)):
        (tmp_path / "photos" / label / "more").mkdir(parents=True)
        for i in range(8):
            pixels = _pixels(rng) // 4
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(tmp_path / "photos" / label / f"{'more/' * (i % 2)}{i}.PNG")
    return tmp_path / "photos"


IMAGES = "[RandomFlip, Conv2D: {n_filters: 4, filter_size: 3}, GlobalAveragePool, Dense: {n_nodes: {n_outputs}}]"


@pytest.mark.parametrize("conv_format", ["NHWC", "NCHW"])
def test_a_folder_is_a_table_and_strays_are_passed_over(make, folder, conv_format):
    for stray in ("red/Thumbs.db", "red/._0.PNG", "README.txt", ".cache/a.png", "__MACOSX/red/a.png", "empty/notes.md"):
        (folder / stray).parent.mkdir(parents=True, exist_ok=True)
        (folder / stray).write_text("not an image")
    Image.new("RGB", (3, 3), "blue").save(folder / "cover.png")
    net = make(
        "{target: label}",
        folder,
        IMAGES,
        extra=f"conv_format: {conv_format}",
        optimizer={"Adam": {"learning_rate": 0.05}},
    )
    assert net.model.input["image"].shape == ((None, 6, 8, 3) if conv_format == "NHWC" else (None, 3, 6, 8))
    assert net.fit(folder, epochs=15, validation_split=0.25, verbose=False)["val_accuracy"][-1] == 1
    answers = net.predict_table(folder)
    assert answers["image"][[0, 8]].tolist() == ["blue/0.PNG", "cover.png"]
    assert answers["label"].tolist() == ["blue"] * 9 + ["red"] * 8
    (folder / "list.csv").write_text("Image\nred\\0.PNG\nblue/2.PNG\n")
    for source in (folder / "list.csv", [folder / "red/0.PNG", folder / "blue/2.PNG"]):
        assert net.predict_table(source)["label"].tolist() == ["red", "blue"]


def test_a_broken_or_huge_image_is_named(make, folder, monkeypatch):
    net, path = make("{target: label}", folder, IMAGES), folder / "red" / "0.PNG"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(FeedError, match=r"cannot read the image .*0\.PNG"):
        net.fit(folder, verbose=False)
    path.write_text("<html>")
    with pytest.raises(FeedError, match=r"0\.PNG is damaged"):
        make("{target: label}", folder, IMAGES)
    monkeypatch.setattr(decoding, "MOST_PIXELS", 47)
    with pytest.raises(FeedError, match="more than 47 pixels"):
        make("{target: label}", folder, IMAGES)
    (folder / "red").rename(folder / "train"), (folder / "blue").rename(folder / "test")
    with pytest.raises(FeedError, match="are splits"):
        make("{target: label}", folder, IMAGES)
