"""Training from a large CSV file and from a folder of JPEGs, and predicting from a cold start. Times are in seconds."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import nnwrap as nn

BACKENDS = ["tensorflow", "jax", "torch", "numpy"]
TABLE = """
data: {target: label}
layers: [Dense: {n_nodes: 64, activation: relu}, Dense: {n_nodes: {n_outputs}}]
train: {batch_size: 256}
"""
IMAGES = """
data: {target: label, features: {image: {Image: {size: 256}}}}
layers:
  - RandomCrop: {size: 224}
  - RandomFlip
  - Conv2D: {n_filters: 16, filter_size: 8, strides: 8, activation: relu}
  - GlobalAveragePool
  - Dense: {n_nodes: {n_outputs}}
train: {batch_size: 32}
"""


def write_table(path, n_rows):
    """Eight floats with some gaps, four integers, six categories, a date and a class."""
    import pyarrow as pa
    import pyarrow.csv

    rng, n = np.random.default_rng(0), 100_000
    with open(path, "wb") as file:
        for start in range(0, n_rows, n):
            columns = {
                f"f{i}": pa.array(rng.normal(size=n).round(4), mask=rng.random(n) < 0.02 * (i < 2)) for i in range(8)
            }
            columns |= {f"i{i}": rng.integers(0, 10 ** (i + 1), n) for i in range(4)}
            columns |= {f"c{i}": rng.choice([f"kind_{j}" for j in range(3 + 4 * i)], n) for i in range(6)}
            columns["day"] = np.datetime64("2020-01-01") + rng.integers(0, 1500, n)
            columns["label"] = rng.choice(["low", "middle", "high"], n)
            options = pyarrow.csv.WriteOptions(include_header=not start, quoting_style="none")
            pyarrow.csv.write_csv(pa.table(columns), file, options)


def write_images(folder, count=1024):
    """Crops of a real photograph, of the size that ImageNet's usually have."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    rng, photos = np.random.default_rng(0), load_sample_images().images
    for i in range(count):
        (folder / str(i % 2)).mkdir(parents=True, exist_ok=True)
        top, left = rng.integers(0, 50), rng.integers(0, 140)
        Image.fromarray(photos[i % 2][top : top + 375, left : left + 500]).save(folder / f"{i % 2}/{i}.jpg", quality=90)


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


class FirstStep(nn.Callback):
    def on_step(self, net, logs):
        net.stop()


class Epochs(nn.Callback):
    def on_fit_begin(self, net):
        self.ends = [time.perf_counter()]

    def on_epoch_end(self, net, logs):
        self.ends.append(time.perf_counter())


def epochs(net, *data, count=4):
    net.fit(*data, epochs=count, callbacks=[clock := Epochs()], verbose=False)
    return np.diff(clock.ends).tolist()


def first_step(path, backend="numpy"):
    nn.load("table.yaml", backend, 0, data=path, verbose=False).fit(path, callbacks=[FirstStep()], verbose=False)


def reading():
    import pyarrow.csv

    rounds = [(timed(lambda: pyarrow.csv.read_csv("1.csv")), timed(lambda: first_step("1.csv"))) for _ in range(6)]
    return np.median(rounds[1:], 0).tolist()


def whole_epoch(path):
    seconds = timed(lambda: nn.load("table.yaml", "numpy", 0, data=path, verbose=False).fit(path, verbose=False))
    return seconds, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def later_epochs(backend):
    net = nn.load("table.yaml", backend, 0, data="1.csv", verbose=False)
    arrays = net.encode("1.csv"), np.random.default_rng(0).integers(0, 3, 1_000_000)
    return np.min([[min(epochs(net, *data, count=2)) for data in (arrays, ["1.csv"])] for _ in range(2)], 0).tolist()


def from_folder(backend):
    nn.Session(backend)  # importing a framework is timed for neither side
    start = time.perf_counter()
    net = nn.load("images.yaml", backend, 0, data="photos", verbose=False)
    loading, (first, *later) = time.perf_counter() - start, epochs(net, "photos")
    return loading + first, min(later)


def data_loader(n_workers):
    """The same model, with Pillow doing what torchvision's Resize, RandomCrop, flip and ToTensor have it do."""
    import torch
    from PIL import Image

    class Photos(torch.utils.data.Dataset):
        paths = sorted(Path("photos").glob("*/*.jpg"))

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, i):
            image = Image.open(self.paths[i]).convert("RGB")
            image = image.resize((image.width * 256 // image.height, 256), Image.Resampling.BILINEAR)
            left, top, flips = (int(torch.randint(n, ())) for n in (image.width - 223, 33, 2))
            image = image.crop((left, top, left + 224, top + 224))
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flips else image
            pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
            return pixels.float().div(255), int(self.paths[i].parent.name)

    workers = {"num_workers": n_workers, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(Photos(), 32, shuffle=True, **(workers if n_workers else {}))
    layers = torch.nn.Conv2d(3, 16, 8, 8), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(16, 2))
    optimizer = torch.optim.Adam(model.parameters())

    def epoch():
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    first, *later = (timed(epoch) for _ in range(4))
    return first, min(later)


def fresh(function, *args):
    """Call a function of this module in a process of its own."""
    code = f"import json, benchmarks.data as d; print(json.dumps(d.{function.__name__}(*{args!r})))"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent), "TF_CPP_MIN_LOG_LEVEL": "3"}
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment).splitlines()[-1])


def main():
    Path("table.yaml").write_text(TABLE), Path("images.yaml").write_text(IMAGES)
    write_table("1.csv", 1_000_000), write_table("10.csv", 10_000_000), write_images(Path("photos"))
    reader, ours = fresh(reading)
    print(
        f"a million rows: pyarrow's reader {reader:.2f}, to our first step {ours:.2f} ({ours / reader:.2f}x)",
        flush=True,
    )
    for backend in BACKENDS:
        arrays, table = fresh(later_epochs, backend)
        print(f"  a later epoch on {backend}: arrays {arrays:.2f}, CSV {table:.2f} ({table / arrays:.2f}x)", flush=True)
    for millions in (1, 10):
        seconds, peak = fresh(whole_epoch, f"{millions}.csv")
        print(f"{millions} million rows and one epoch on numpy: {seconds:.1f}, peak {peak:.0f} MB", flush=True)
    peer = np.min([fresh(data_loader, n) for n in (0, os.cpu_count())], 0)
    print(f"1,024 JPEGs, first and later epochs: DataLoader {peer[0]:.2f}, {peer[1]:.2f}", flush=True)
    for backend in BACKENDS:
        own = np.array(fresh(from_folder, backend))
        print("  {}: {:.2f}, {:.2f} ({:.2f}x, {:.2f}x ahead)".format(backend, *own, *peer / own), flush=True)
    with open("1.csv") as file:
        lines = [file.readline() for _ in range(1001)]
    Path("train.csv").write_text("".join(lines)), Path("new.csv").write_text("".join(lines[:11]))
    nn.load("table.yaml", "numpy", data="train.csv", verbose=False).save("table.h5")
    command = [sys.executable, "-m", "nnwrap", "predict", "table.h5", "--data", "new.csv", "--out", "out.csv"]
    command += ["--overwrite", "--backend", "numpy"]
    times = [timed(lambda: subprocess.run(command, check=True, capture_output=True)) for _ in range(5)]
    print(f"nnwrap predict on ten rows, from start: {np.median(times):.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
