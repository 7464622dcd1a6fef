"""Forecast Seattle's highest temperature for three days. Compare with no change, and with the season's average."""

import argparse
from importlib.resources import files
from pathlib import Path

import pandas as pd

import nnwrap as nn

TEST_FROM = "2015-01-01"


def write_tables(folder):
    days = pd.read_csv(files("vega_datasets") / "_data/seattle-weather.csv", parse_dates=["date"])
    days = days.drop(columns="weather")  # the measurements alone
    folder.mkdir(parents=True, exist_ok=True)
    days[days["date"] < TEST_FROM].to_csv(folder / "train.csv", index=False)
    days.to_csv(folder / "all.csv", index=False)  # the first test days' windows reach back into the year before
    return days


def main(out="out", backend="numpy", epochs=60):
    folder = Path(out, "forecast")
    days = write_tables(folder)

    net = nn.load(Path(__file__).with_name("model.yaml"), backend=backend, seed=0, data=folder / "train.csv")
    net.fit(folder / "train.csv", epochs=epochs)
    net.save(folder / "weather.h5")

    net = nn.load(folder / "weather.h5", backend=backend)
    forecasts = pd.DataFrame(net.predict_table(folder / "all.csv", keep="date"))
    last = forecasts.iloc[-1]
    print(f"the day after {last['date']}: {last['temp_max+1']:.1f} °C")

    truth, is_test, month = days["temp_max"], days["date"] >= TEST_FROM, days["date"].dt.month
    monthly_mean = month.map(truth[~is_test].groupby(month).mean())
    errors = {}
    for ahead in (1, 3):
        # A row holds the forecasts made on its day, so they are moved down to the day that they are for.
        guesses = {
            "network": forecasts[f"temp_max+{ahead}"].shift(ahead),
            "no change": truth.shift(ahead),
            "monthly mean": monthly_mean,
        }
        errors[ahead] = {name: (guess - truth)[is_test].abs().mean() for name, guess in guesses.items()}
        print(f"MAE in °C, {ahead} day(s) ahead:", ", ".join(f"{name} {e:.2f}" for name, e in errors[ahead].items()))
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="out")
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--epochs", type=int, default=argparse.SUPPRESS)
    main(**vars(parser.parse_args()))
