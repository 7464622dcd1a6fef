"""Tables as people save them give the clean table's numbers, or a message that names the place."""

import gzip
import json

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import nnwrap as nn
from nnwrap.data import tables
from nnwrap.data.cells import columns
from nnwrap.data.readers import delimited, reader
from nnwrap.errors import FeedError

ORIGIN = "{target: origin}"


def _csv(table, **options):
    return table.to_csv(index=False, **options)


def _dates(pattern):
    return lambda t: _csv(t.assign(sold=t.sold.dt.strftime(pattern)))


def _weights(spell, **options):
    return lambda t: _csv(t.assign(weight=t.weight.map(spell)), **options)


SPELLINGS = {
    "semicolons and decimal commas": lambda t: _csv(t, sep=";", decimal=","),
    "quoted decimal commas": lambda t: _csv(t, decimal=","),
    "tabs": lambda t: _csv(t, sep="\t"),
    "pipes": lambda t: _csv(t, sep="|"),
    "quotes everywhere": lambda t: _csv(t, quoting=1),
    "spaces after commas": lambda t: _csv(t).replace(",", ", "),
    "spaces before quotes": lambda t: _csv(t, quoting=1).replace('","', '", "'),
    "windows": lambda t: _csv(t, lineterminator="\r\n").encode("utf-8-sig"),
    "utf-16": lambda t: _csv(t, sep="\t").encode("utf-16"),
    "old line ends": lambda t: _csv(t, lineterminator="\r"),
    "a title": lambda t: "origin,,,,\nExported, by someone\n\nsep=,\n" + _csv(t),
    "empty rows": lambda t: _csv(t).replace("\n", "\n,,,,\n\n  \n", 7) + "\n\n",
    "a repeated header": lambda t: _csv(t[:20]) + _csv(t[20:]),
    "files joined end to end": lambda t: _csv(t[:20]).encode("utf-8-sig") + _csv(t[20:]).encode("utf-8-sig"),
    "trailing separators": lambda t: _csv(t).replace("\n", ",\n").replace(",\n", "\n", 1),
    "an index": lambda t: t.to_csv(),
    "other headers": lambda t: _csv(t[t.columns[::-1]].rename(columns=lambda name: f" {name.upper()} ")),
    "gaps": lambda t: _csv(t, na_rep="n/a"),
    "dashes for gaps": lambda t: _csv(t, na_rep=" - "),
    "letter case": lambda t: _csv(t.assign(maker=[x.upper() if i % 5 == 0 else x for i, x in enumerate(t.maker)])),
    "thousands": _weights("{:,}".format),
    "thousands points": _weights(lambda x: f"{x:,}".replace(",", "."), sep=";", decimal=","),
    "currency": _weights(lambda x: f"{x:,} €".replace(",", "\N{NO-BREAK SPACE}")),
    "percent": _weights(lambda x: f"{x * 100}%"),
    "brackets": lambda t: _csv(t.assign(delta=t.delta.map(lambda x: f"({-x})" if x < 0 else x))),
    "day first": _dates("%d/%m/%Y"),
    "month first": _dates("%m/%d/%y 12:00 AM"),
    "dots": _dates("%d.%m.%Y"),
    "month names": _dates("%a, %B %d, %Y"),
    "short month names": _dates("%d-%b-%y"),
    "time zones": _dates("%Y-%m-%dT05:30:00+05:30"),
}


def _same(net, source, expected):
    """Training on the source sees the same numbers."""
    table = net.tables.for_scoring(source, None, None)
    for actual, wanted in zip(table.take(table.rows).values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-6)


@pytest.fixture
def clean(cars):
    """The inputs and labels, worked out with pandas."""
    days = (cars.sold - pd.Timestamp(0)).dt.days
    turn = 2 * np.pi * days / 365.2425
    delta, trend, weight = ((x - x.mean()) / x.std(ddof=0) for x in (cars.delta, days, cars.weight))
    parts = [delta.fillna(0), delta.isna(), pd.get_dummies(cars.maker), trend, np.sin(turn), np.cos(turn)]
    x = pd.concat([*parts, pd.get_dummies(cars.sold.dt.day_of_week), weight], axis=1).to_numpy(float)
    return x, pd.factorize(cars.origin, sort=True)[0]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_csv_file_in_any_spelling(spelling, cars, clean, make, tmp_path):
    text = SPELLINGS[spelling](cars)
    (path := tmp_path / "cars.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    _same(make(ORIGIN, path), path, clean)


def test_every_format_gives_the_same(cars, clean, make, tmp_path):
    cars.to_parquet(tmp_path / "a.parquet")
    cars.to_json(tmp_path / "a.jsonl", orient="records", lines=True, date_format="iso")
    cars.to_json(tmp_path / "a.json", orient="records", indent=1, date_format="iso")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(_csv(cars).encode()))
    with pd.ExcelWriter(tmp_path / "a.XLSX", "openpyxl") as book:
        pd.DataFrame({"notes": ["see the next sheet"]}).to_excel(book, sheet_name="about")
        cars.to_excel(book, sheet_name="cars", startrow=3, startcol=1, index=False, na_rep="n/a")
    records = json.loads((tmp_path / "a.json").read_text())
    typed = [{k.upper() if i % 2 else k: v for k, v in row.items() if v is not None} for i, row in enumerate(records)]
    (tmp_path / "b.jsonl").write_text("\n\n".join(map(json.dumps, typed)), "utf-8-sig")
    frames = [
        cars,
        cars.convert_dtypes(),
        cars.astype({"maker": "category"}),
        cars.set_index("sold"),
        cars.astype(object),
    ]
    frames += [pl.from_pandas(cars), pl.from_pandas(cars).cast({"maker": pl.Categorical}), pa.Table.from_pandas(cars)]
    for source in [*sorted(tmp_path.iterdir()), *frames, cars.to_dict("list"), cars.to_dict("records"), dict(cars)]:
        _same(make(ORIGIN, source), source, clean)


def _written(tmp_path, cells, separator=";"):
    rows = "".join(f"{cell}{separator}{'ab'[i % 2]}x\n" for i, cell in enumerate(cells))
    (path := tmp_path / "t.csv").write_text(f"A title\n\nvalue{separator}origin\n{rows}", "utf-8")
    return path


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", "3 or 4", "5"], r"t.csv: row 6, column 'value': '3 or 4' is not a number"),
        (["1.5", "2.25", "2,5"], "row 6.*'2,5' does not fit the column's decimal mark"),
        (["12", "1.234", "5.678"], "row 5.*'1.234' may have decimals or a thousands separator"),
        (["$1", "$2", "€3"], "row 6.*another unit"),
        (["1", "2", "3%"], "row 6.*another unit"),
        (["1", "inf", "3"], "row 5.*infinite"),
        ([f"{i} kg" for i in range(20)], "row 4.*'0 kg' is not a number"),
        (["01/01/2024", "01/02/2024"], "row 5.*'01/02/2024' is ambiguous.*dmy or mdy"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "row 6.*no date in the column's order"),
        (["2024-01-01", "2024-01-02", "2024-02-30"], "row 6.*is not a date"),
        (["1", "2;3", "4"], "row 5 has 3 cell"),
        (["1", '"2', "4"], "line 5 has a quote"),
        (["1", "2", "3", "Total"], "row 7 says 'Total'"),
        (["1"] * 400 + ['"2', "4", '6" wide'], "line 404 has a quote"),
        ([], "no rows"),
    ],
)
def test_a_doubtful_cell_is_refused_with_its_row(cells, message, make, tmp_path):
    with pytest.raises(FeedError, match=message):
        make(ORIGIN, _written(tmp_path, cells))


def test_options_settle_what_is_ambiguous(make, tmp_path):
    path = _written(tmp_path, ["1.234", "5.678"])
    assert make(ORIGIN, nn.open_table(path, decimal=",")).encoding.features["value"].mean == 3456
    assert make('{target: origin, decimal: "."}', path).encoding.features["value"].mean == pytest.approx(3.456)
    path = _written(tmp_path, ["01/02/1970", "01/02/1970"])
    assert make(ORIGIN, nn.open_table(path, date_order="dmy")).encoding.features["value"].mean == 31
    assert make("{target: origin, date_order: mdy}", path).encoding.features["value"].mean == 1
    path.write_bytes("größe,origin\n1,é\n2,b\n".encode("cp1252"))
    with pytest.raises(FeedError, match=r"t.csv: line 1 cannot be decoded.*--encoding"):
        make(ORIGIN, path)
    assert make(ORIGIN, nn.open_table(path, encoding="cp1252")).encoding.targets["origin"].classes == ["b", "é"]
    table = {"value": [1, -999, 3], "origin": ["NA", "EU", "NA"]}
    with pytest.raises(FeedError, match="row 0, column 'origin': the target is missing"):
        make(ORIGIN, table)
    encoding = make("{target: origin, gaps: [-999]}", table).encoding
    assert (encoding.features["value"].mean, encoding.targets["origin"].classes) == (2, ["EU", "NA"])


def test_what_a_later_chunk_shows_holds_for_the_first(make, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 2**12)
    monkeypatch.setattr(delimited, "_HEAD_BYTES", 2**12)
    many = 5000
    assert make(ORIGIN, _written(tmp_path, ["1,500"] * many + ["1,5"])).encoding.features["value"].mean == 1.5
    dates = make(ORIGIN, _written(tmp_path, ["01/02/1970"] * many + ["13/02/1970"])).encoding.features["value"]
    assert round(dates.mean) == 31
    with pytest.raises(FeedError, match=r"row 4.*'soon' is not a number"):
        make(ORIGIN, _written(tmp_path, ["soon"] * 2000 + ["7"] * many))
    assert make(ORIGIN, _written(tmp_path, [""] * many + ["7"])).encoding.features["value"].mean == 7
    path = _written(tmp_path, ["1"] * many + ["\n  \n1", "x"])
    with pytest.raises(FeedError, match=f"row {many + 7}, column"):
        make(ORIGIN, path)
    path.write_bytes(path.read_bytes().replace(b"\nx", b"\n\xe9"))
    with pytest.raises(FeedError, match="cannot be decoded"):
        make(ORIGIN, path)


def test_random_spellings_of_numbers_read_back(make, tmp_path):
    rng = np.random.default_rng(0)
    for group, mark in [",.", ".,", " ,", "'.", "\u202f,", " ."]:
        values = (rng.normal(size=40) * 10.0 ** rng.integers(-2, 8, 40)).round(digits := int(rng.choice([1, 2, 4])))
        cells = [f"{x:,.{digits}f}".translate({44: group, 46: mark, 45: "\N{MINUS SIGN}"}) for x in values]
        net = make(
            "{target: origin, features: {value: {Number: {mean: 0, std: 1}}}}", path := _written(tmp_path, cells)
        )
        np.testing.assert_allclose(net.encode(path)["x"][:, 0], values, 1e-6)


def test_text_keeps_its_quotes_and_line_breaks(make, tmp_path):
    texts = ['"Quoted", she said', "two\nlines, here", '5" wide', "a, b; c"]
    table = pd.DataFrame({"review": texts, "origin": ["a", "b"] * 2})
    net = make("{target: origin, features: {review: {Category: {min_count: 1}}}}", table)
    (tmp_path / "a.csv").write_text(_csv(table))
    assert net.predict_table(tmp_path / "a.csv", keep="review")["review"].tolist() == texts
    del texts[1]
    for name, end in (("a.tsv", "\tx"), ("a.txt", "")):  # as programs write them, with no quoting
        (tmp_path / name).write_text("".join(f"{text}{end}\n" for text in ["review", *texts]))
        assert net.predict_table(tmp_path / name, keep="review")["review"].tolist() == texts


def test_files_that_are_no_tables_are_named(cars, make, tmp_path):
    for name, message in {
        "a.xlsx": "not a whole .xlsx",
        "a.parquet": "not a whole Parquet",
        "a.jsonl": "line 1 is not valid JSON",
        "a.xls": "Save it as .xlsx",
    }.items():
        (tmp_path / name).write_text("origin,b\n1,2")
        with pytest.raises(FeedError, match=f"{name}: .*{message}"):
            make(ORIGIN, tmp_path / name)
    with pytest.raises(FeedError, match="no such file"):
        make(ORIGIN, "https://example.invalid/cars.parquet")
    with pytest.raises(FeedError, match=r"lacks the column\(s\) 'origin'. It has: 'weight'"):
        make(ORIGIN, cars.drop(columns="origin"))
    with pytest.raises(FeedError, match="more than one column that could be 'weight'"):
        make(ORIGIN, pd.concat([cars, cars.weight], axis=1))
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("later")):
        for row in (["origin", "a"], ["x", 1], ["y", len(sheet.title)]):
            sheet.append(row)
    book.save(tmp_path / "b.xlsx")
    with pytest.raises(FeedError, match="Choose one with --sheet"):
        make(ORIGIN, tmp_path / "b.xlsx")
    assert make(ORIGIN, nn.open_table(tmp_path / "b.xlsx", sheet="Later")).encoding.features["a"].mean == 3


def test_limits(make, tmp_path, monkeypatch):
    (path := tmp_path / "wide.csv").write_text(",".join(["origin", *map(str, range(reader.MOST_COLUMNS))]))
    with pytest.raises(FeedError, match="more than 50,000 columns"):
        make(ORIGIN, path)
    monkeypatch.setattr(columns, "MOST_WORDS", 10)
    with pytest.raises(FeedError, match=r"row 14.*more than 10 distinct values"):
        make("{target: origin, kinds: {value: Category}}", _written(tmp_path, range(100)))


def test_a_table_on_disk_trains_on_each_row_once(cars, clean, make, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "BLOCK_BYTES", 200)
    monkeypatch.setattr(tables, "WINDOW_BYTES", 1000)
    cars.to_csv(path := tmp_path / "cars.csv", index=False)
    net = make(ORIGIN, path, optimizer={"SGD": {"learning_rate": 0}}, batch_size=7)
    assert isinstance(net.train_state.draft.survey.table.stored, np.memmap)
    _same(net, path, clean)
    assert net.fit(path, verbose=False)["loss"] == pytest.approx([net.evaluate({"x": clean[0]}, clean[1])["loss"]])
    np.testing.assert_allclose(net.predict(path), net.predict({"x": clean[0]}), atol=1e-6)


def test_a_file_that_changes_after_load_is_read_again(cars, make, tmp_path):
    cars.to_csv(path := tmp_path / "cars.csv", index=False)
    net = make(ORIGIN, path, batch_size=10)
    cars[:20].to_csv(path, index=False)
    net.fit(path, verbose=False)
    assert net.step == 2


def test_a_value_is_the_same_in_any_type(make):
    days = pd.to_timedelta([1, 2, 3, 4], unit="D")
    table = {"wait": days, "month": pd.period_range("2024-01", periods=4, freq="M"), "on": [True, False] * 2}
    table |= {
        "zip": ["01234", "12345678901"] * 2,
        "rate": pd.Categorical([1.125, -999, 2.375, -999]),
        "origin": range(4),
    }
    net = make('{target: origin, kinds: {zip: Category}, gaps: -999, decimal: ","}', table := pd.DataFrame(table))
    assert (net.encoding.features["wait"].mean, net.encoding.features["rate"].mean) == (2.5 * 86400, 1.75)
    other = {"wait": days.as_unit("ms"), "month": ["2024-01", "Feb 2024", "2024-03-01", "4/2024"], "on": [1, 0] * 2}
    other |= {"zip": [1234.0, 12345678901.0] * 2, "rate": ["1,1250", "-999,0", "2,375", ""]}
    np.testing.assert_array_equal(net.encode(other)["x"], net.encode(table)["x"])
    with pytest.warns(UserWarning, match="'on' has values that training did not: 'maybe'"):
        net.predict(other | {"on": ["maybe", "no"] * 2})
    with pytest.warns(UserWarning, match="'wait' is empty"):
        net.predict(other | {"wait": [None] * 4})
    labels = make("{target: {origin: Labels}}", {"a": [1, 2, 3], "origin": ["1,2", "1,10", "3,0"]})
    assert labels.encoding.targets["origin"].classes == ["0", "1", "2", "3", "10"]


def test_merged_cells_and_totals_in_a_sheet(make, tmp_path):
    book = openpyxl.Workbook()
    for row in [["shop", "a", "origin"], *([{0: "north", 3: "south"}.get(i), i, 2 * i] for i in range(6))]:
        book.active.append(row)
    book.active.merge_cells("A2:A4"), book.active.merge_cells("A5:A7")
    book.save(path := tmp_path / "a.xlsx")
    assert make(ORIGIN, path).predict_table(path, keep="SHOP")["SHOP"].tolist() == ["north"] * 3 + ["south"] * 3
    book.active.append([None, 15, 30])
    book.save(path)
    with pytest.raises(FeedError, match="row 8 adds up"):
        make(ORIGIN, path)
