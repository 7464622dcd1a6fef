"""What is learned from a table: kinds, features, targets and splits."""

import numpy as np
import pandas as pd
import pytest

import nnwrap as nn
from nnwrap.data.splitting import Split
from nnwrap.errors import ConfigError, FeedError, ShapeError

MLP = "[Dense: {n_nodes: 16, activation: tanh}, Dense: {n_nodes: {n_outputs}}]"
FAST = {"optimizer": {"Adam": {"learning_rate": 0.03}}, "epochs": 40}


def test_kinds_are_inferred_and_printed(cars, model_file, capsys):
    n = range(len(cars))
    cars = cars.assign(
        carId=n,
        year=n,
        plate=[f"B-{i}x" for i in n],
        blank=None,
        used=cars.weight > 999,
        screen=["720p", "1080p"] * 30,
        tags=[["a", "b"], []] * 30,
        owner=[f"Smith, Mr. John {'A' + 'b' * i}" for i in n],
        review=[f"it is car number {i} of all these" for i in n],
    )
    net = nn.load(
        model_file("data: {target: origin}\nlayers: [Dense: {n_nodes: {n_outputs}, input: x}]"), "numpy", data=cars
    )
    assert capsys.readouterr().err.splitlines() == [
        "target, Category: origin",
        "Number: delta, weight, year",
        "Category: maker, screen, used",
        "read by no layer: review",
        "Date: sold",
        "Labels: tags",
        "left out, as it is empty: blank",
        "left out, as it is an id: carId",
        "left out, as it holds names: owner",
        "left out, as its values hardly repeat, like ids: plate",
    ]
    assert len(net.predict(cars.drop(columns=["review", "plate", "origin"]))) == 60


def test_rare_unseen_and_missing_values_have_a_place(make):
    table = {"c": ["a", "a", "b", "b", "rare", None, None], "n": [1, 2, 3, 4, 5, 6, 7], "k": [5] * 7, "y": range(7)}
    new = {"c": ["B ", "rare", "new", "n/a"], "n": [4, None, 6, 2], "k": [5, 6, 7, 8]}
    expected = [[0, 0, 1, 0, 0, 0], [0, 0, 0, 1, 0, 0], [0, 0, 0, 1, 0, 1], [1, 0, 0, 0, 0, -1]]
    np.testing.assert_allclose(make("{target: y}", table).encode(new)["x"], expected)
    # A column for the others that training never set would meet untrained weights.
    all_known = make("{target: y, features: {c: {Category: {min_count: 1}}}}", table)
    assert all_known.encode(new)["x"].sum(1).tolist() == [1, 1, 0, 1]
    layers = "[Embedding: {n_tokens: {c.n_tokens}, size: 1}]"
    ids = make("{target: y, features: {c: {Category: {as_ids: true}}}}", table, layers)
    assert ids.encode(new)["c"].tolist() == [3, 0, 0, 1]
    assert ids.fit(table, verbose=False)


def test_nothing_is_learned_from_validation_rows(make, cars):
    cars["review"], cars["unique"] = [f"w{i} w{i}" for i in range(60)], [f"u{i}" for i in range(60)]
    features = "{weight: Number, review: Text, unique: {Category: {min_count: 1}}}"
    layers = "[Dense: {n_nodes: {n_outputs}, input: x}]"
    early = make(
        f"{{target: [origin, power], features: {features}}}",
        cars := cars.assign(power=cars.weight * 2.0),
        layers,
        validation_split=0.25,
    )
    training = cars[early.train_state.draft.survey.rows(early.train_state.draft.split)[0]]
    late = make(f"{{target: [origin, power], features: {features}}}", cars, layers)
    late.freeze("Dense/bias")
    assert late.fit(cars, validation_split=0.25, verbose=False)["val_loss"]
    assert len(training) == 45 and not late.get_parameters()["Dense/bias"].any()
    for encoding in (early.encoding, late.encoding):
        assert encoding.features["weight"].mean == pytest.approx(training.weight.mean())
        assert encoding.targets["power"].std == pytest.approx(training.power.std(ddof=0))
        assert set(encoding.features["unique"].values) == set(training.unique)
        assert set(encoding.features["review"].vocabulary) == set(training.review.str.split().str[0])
    changed = make(f"{{target: origin, features: {features}}}", cars, layers)
    changed.set_parameters({name: x + 1 for name, x in changed.get_parameters().items()})
    with pytest.raises(ConfigError, match="the same validation_split"):
        changed.fit(cars, validation_split=0.25)


def test_splits_keep_shares_and_groups(make):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"y": ["rare"] + ["a"] * 159 + ["b"] * 40, "n": rng.random(200), "who": np.arange(200) // 5})
    stratified, grouped = (
        make(f"{{target: y, {more}}}", table).train_state.draft.survey for more in ("", "group: who")
    )
    assert "who" not in grouped.plan.features
    for seed in range(10):
        for fraction in (0.1, 0.25, 0.9):
            held = stratified.rows(Split(fraction, seed))[1]
            assert not held[0] and abs(held[160:].sum() - 40 * fraction) <= 1 and abs(held.sum() - 200 * fraction) <= 1
            training, held = grouped.rows(Split(fraction, seed))
            assert set(table.who[training]).isdisjoint(table.who[held]) and (training ^ held).all()
    table["who"] = np.sqrt(np.arange(200)).astype(int)  # groups of 1 to 27 rows
    uneven = make("{target: y, group: who}", table).train_state.draft.survey
    assert all(abs(uneven.rows(Split(0.3, seed))[1].sum() - 60) < 14 for seed in range(10))
    assert stratified.rows(Split(0.1, 0))[1].tolist() != stratified.rows(Split(0.1, 1))[1].tolist()
    assert stratified.rows(Split(0.1))[1].tolist() == [False] * 180 + [True] * 20


@pytest.mark.parametrize("mean", [3e4, 1e11])
def test_numbers_train_standardised_and_come_back_in_their_units(make, mean, rng):
    table = pd.DataFrame({"a": (a := rng.normal(size=64)), "price": mean + 500 * a})
    net = make("{target: price}", table, **FAST | {"epochs": 100})
    net.fit(table, verbose=False)
    errors = net.predict_table(table)["price"] - table.price
    assert errors.abs().max() < 5
    np.testing.assert_array_equal(net.predict(table)[:, 0], net.predict_table(table)["price"])
    table["price"] += 250
    scores = net.evaluate(table)
    assert scores["mae"] == pytest.approx(250, abs=5)
    assert scores["loss"] == pytest.approx((scores["rmse"] / table.price.std(ddof=0)) ** 2, 1e-3)


@pytest.mark.parametrize(("last", "cost"), [("softplus", "MSE"), ("relu", "MAE"), ("null", "Poisson")])
def test_a_bounded_output_can_still_reach_its_target(make, last, cost):
    table = {"kind": ["few", "many"] * 16, "count": [2, 9] * 16}
    layers = f"[Dense: {{n_nodes: 1, activation: {last}, initializers: {{bias: {{Constant: {{value: 2}}}}}}}}]"
    net = make("{target: count}", table, layers, cost=cost, **FAST | {"epochs": 300})
    net.fit(table, verbose=False)
    np.testing.assert_allclose(net.predict_table(table)["count"], table["count"], atol=0.4)


def test_classes_labels_and_numbers_at_once(make, cars):
    cars["tags"] = np.where(cars.maker == "Audi", "fast; new", np.where(cars.maker == "Citroën", "old", ""))
    cars["doors"] = np.where(cars.weight > 1500, 5, 3)
    net = make(
        "{target: [origin, tags: Labels, doors: Category, weight], ignore: sold}",
        cars.assign(w=cars.weight),
        MLP,
        **FAST,
    )
    history = net.fit(cars.assign(w=cars.weight), verbose=False)
    assert {"origin_accuracy", "tags_f1", "doors_accuracy", "weight_mae"} < history.keys()
    answers = pd.DataFrame(net.predict_table(cars.assign(w=cars.weight)))
    assert (answers.tags == cars.tags.str.replace("; ", "|")).all()
    assert (answers.origin == cars.origin).mean() == net.evaluate(cars.assign(w=cars.weight))["origin_accuracy"] > 0.9
    assert (answers.doors == cars.doors).mean() > 0.9 and (answers.weight - cars.weight).abs().mean() < 60
    np.testing.assert_allclose(answers.filter(like="origin_probability").sum(axis=1), 1, 1e-5)
    counts, names = net.confusion_matrix(cars.assign(w=cars.weight))
    assert counts.tolist() == pd.crosstab(cars.origin, answers.origin).loc[names, names].to_numpy().tolist()


def test_the_cost_decides_what_numbers_are(make, cars):
    cars["origin"] = np.where(cars.weight > 1500, 10, 2)
    assert make("{target: origin}", cars, cost="SoftmaxCrossEntropy").encoding.targets["origin"].classes == ["2", "10"]
    net = make("{target: origin}", cars, cost="SigmoidCrossEntropy", **FAST)
    net.fit(cars.drop(columns="origin"), cars.origin, verbose=False)
    assert net.predict(cars).shape == (60, 1) and (net.predict_table(cars)["origin"] == cars.origin).mean() > 0.9


def test_weights_go_by_column_and_by_class_name(make, cars):
    cars["share"] = np.where(cars.origin == "Japan", 3.0, 1.0)
    by_class = make("{target: origin, ignore: share}", cars, class_weight={"japan": 3})
    plain = make("{target: origin, ignore: share}", cars)
    expected = plain.evaluate(plain.encode(cars), pd.factorize(cars.origin, sort=True)[0], sample_weight=cars.share)
    for net in (by_class, make("{target: origin, weight: share}", cars)):
        assert net.evaluate(cars)["loss"] == pytest.approx(expected["loss"])
    assert plain.evaluate(cars, sample_weight=cars.share) == expected


def test_rows_without_a_target(make, cars):
    cars.loc[5, "origin"] = None
    with pytest.raises(FeedError, match=r"row 5, column 'origin'.*skip_unlabelled"):
        make("{target: origin}", cars)
    net = make("{target: origin, skip_unlabelled: true}", cars)
    assert net.evaluate(cars) == net.evaluate(cars.drop(5)) and len(net.predict(cars)) == 60
    with pytest.raises(FeedError, match=r"row 0.*'Korea' is not one of the model's classes"):
        net.evaluate(cars.assign(origin="Korea"))


def test_mistakes_are_explained(make, cars, model_file):
    with pytest.raises(ShapeError, match=r"shape \(batch, 3\).*n_outputs"):
        make("{target: origin}", cars, "[Dense: {n_nodes: 5}]")
    with pytest.raises(ConfigError, match="give the answer away"):
        make("{target: origin, features: [weight, Origin]}", cars)
    with pytest.raises(ConfigError, match="takes the place of `input`"):
        make("{target: origin}", cars, extra="input: [null, 3]")
    with pytest.raises(ConfigError, match="its sizes come from a table"):
        make("{target: origin}", None)
    with pytest.raises(FeedError, match="both 'A' and 'a'"):
        make("{target: origin}", cars.assign(origin=["a", "A"] * 30))
    net = make("{target: origin}", cars)
    with pytest.raises(FeedError, match="takes its columns by name"):
        net.predict(net.encode(cars)["x"])
    with pytest.raises(FeedError, match=r"lacks the column\(s\) 'maker'"):
        net.predict(cars.drop(columns="maker"))


SERIES = "{target: sales, window: {size: 3, horizon: 2}, group: shop}"
FLAT = "[Flatten, Dense: {n_nodes: {n_outputs}}]"


@pytest.fixture
def sales():
    days = pd.date_range("2024-01-01", periods=20)
    table = pd.concat(
        pd.DataFrame({"day": days, "shop": shop, "sales": start + np.arange(20.0)})
        for shop, start in (("a", 0), ("b", 100))
    )
    return table.sample(frac=1, random_state=0).reset_index(drop=True)


def test_windows_follow_time_stay_in_their_group_and_validate_on_the_end(make, sales):
    sales.loc[sales.sales == 108, "sales"] = None
    net = make(SERIES, sales, FLAT, validation_split=0.25)
    number = net.encoding.features["sales"]
    assert number.mean == pytest.approx(sales[sales.day < "2024-01-16"].sales.mean())
    firsts = []
    for table in net.tables.for_training(sales, None, None, net.train_state.draft.split):
        x, y = table.take(table.rows).values()
        past = x[:, :, net.encoding.joined["sales"]]
        expected = y[:, :1] + np.arange(-3, 0)
        np.testing.assert_array_equal(past[..., 1], expected == 108)
        np.testing.assert_allclose(
            (past[..., 0] * number.std + number.mean)[expected != 108], expected[expected != 108], atol=1e-3
        )
        firsts.append(y[:, 0].tolist())
        assert (y[:, 1] == y[:, 0] + 1).all()
    assert firsts[0] == [*range(3, 14), *range(103, 107), *range(109, 114)]
    assert firsts[1] == [*range(15, 19), *range(115, 119)]


def test_each_row_gets_its_forecasts(make, sales):
    net = make(SERIES.replace("group", "features: [], group").replace("horizon", "time: day, horizon"), sales, FLAT)
    std = net.encoding.targets["sales"].std
    net.set_parameters({"Dense/weight": [[0, 0], [0, 0], [1, 1]], "Dense/bias": [1 / std, 2 / std]})
    found, step = net.predict_table(sales), sales.sales % 100
    for name, ahead, first in (("sales", 0, 3), ("sales+1", 1, 2), ("sales+2", 2, 2)):
        np.testing.assert_allclose(found[name], (sales.sales + ahead).where(step >= first), atol=1e-3)
    with pytest.raises(FeedError, match="an earlier row has the same time"):
        make("{target: sales, window: 3}", sales, FLAT)
    with pytest.raises(FeedError, match="no whole window"):
        net.predict(sales[:2])


def test_a_series_is_ordered_by_a_date_that_is_no_feature_and_its_holes_are_pointed_out(make, sales):
    one = sales[sales.shop == "a"]
    net = make("{target: sales, features: [], window: 3}", one, FLAT)
    assert np.isnan(net.predict_table(one)["sales"]).tolist() == (one.sales < 3).tolist()
    with pytest.warns(UserWarning, match="'day' skips ahead 1 time"):
        net.predict(one[one.sales != 9])


def test_columns_that_repeat_are_no_ids_and_gaps_are_no_values(make):
    table = {
        "store_id": list(range(60)) * 500,
        "city": np.repeat([f"c{i}" for i in range(1000)], 30),
        "y": [1, 2] * 15000,
    }
    assert make("{target: y}", table | {"notes": ["NA"] * 30000}).encoding.left_out == {"notes": "it is empty"}


def test_a_feature_must_learn_into_its_arguments(make, cars, monkeypatch):
    monkeypatch.setattr(nn.registry, "_custom", dict(nn.registry._custom))

    class Forgetful(nn.Feature):
        reads, top = "numbers", 1.0

        def observe(self, values):
            self.top = values.max()

        def encode(self, values):
            return values / self.top

    with pytest.raises(ConfigError, match="would not be saved"):
        make("{target: origin, features: {weight: Forgetful}}", cars)


def test_further_training_with_another_seed_holds_out_the_same_rows(make, cars, tmp_path):
    net = make("{target: origin}", cars, validation_split=0.3, optimizer={"SGD": {"learning_rate": 0}})
    first = net.fit(cars, verbose=False)["val_loss"]
    net.save(tmp_path / "a.h5")
    assert nn.load(tmp_path / "a.h5", "numpy", seed=5).fit(cars, verbose=False)["val_loss"] == first
    with pytest.warns(UserWarning, match="not the rows that the run began on"):
        net.fit(cars[::-1], resume=True, epochs=2, verbose=False)
