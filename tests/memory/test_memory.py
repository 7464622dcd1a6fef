"""The replay buffer and the episode memory, against Python's own containers."""

from collections import deque

import numpy as np
import pytest

import nnwrap as nn
from nnwrap.errors import CheckError
from nnwrap.memory.episodes import EpisodeMemory
from nnwrap.memory.replay import ReplayBuffer
from tests.helpers import close, costly_steps

FIELDS = {"x": ((2,), "float32"), "id": ((), "int64"), "odd": ((), "bool")}


def inputs(*lead):
    return {key: nn.Input((*lead, *shape), dtype=dtype) for key, (shape, dtype) in FIELDS.items()}


def values(ids):
    ids = np.asarray(ids, "int64")
    return np.stack([ids, -ids], -1).astype("float32"), ids, ids % 2 == 1


def test_the_buffer_wraps_around_and_samples_what_it_held(backend):
    buffer, batch, session, held = ReplayBuffer(5, FIELDS), inputs(None), nn.Session(backend, seed=0), deque(maxlen=5)
    add, drawn = buffer.add(batch), buffer.sample(200)
    both = session.function(batch, [drawn, buffer.size], add)
    with pytest.raises(CheckError, match="the replay buffer is empty"):
        both(*values([1, 2, 3]))
    session.function(batch, updates=add)(*values([1]))
    held.append(1)
    for ids in ([2, 3, 4], [5, 6, 7], range(8, 20), [20, 21, 22], [23, 24, 25]):
        sample, size = both(*values(ids))
        assert (size, set(sample["id"])) == (len(held), set(held))
        close(tuple(sample.values()), values(sample["id"]), 0)
        held.extend(ids)
    session.run(updates=buffer.clear())
    assert session.run(buffer.size) == 0


def test_samples_are_uniform_and_new_in_each_run():
    buffer, session = ReplayBuffer(10, {"id": ((), "int32")}), nn.Session("numpy", seed=0)
    session.run(updates=buffer.add({"id": [0, 1, 2, 3]}))
    drawn = buffer.sample(4000)["id"]
    first, second = session.run(drawn), session.run(drawn)
    assert abs(np.bincount(first) - 1000).max() < 110  # four standard deviations
    assert (first != second).any()


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_adding_and_sampling_never_copy_a_table(backend):
    buffer, memory, batch = ReplayBuffer(10**6, FIELDS), EpisodeMemory(32, 10**5, FIELDS), inputs(None)
    feeds, session = dict(zip(batch.values(), values(range(32)), strict=True)), nn.Session(backend)
    assert costly_steps(session, 1000, buffer.add(batch), buffer.sample(32), feeds) == []
    for rows in (None, batch["id"], batch["odd"]):
        assert costly_steps(session, 1000, memory.append(batch, rows), None, feeds) == []


def test_episodes_follow_lists(backend, rng):
    memory, session, lists = EpisodeMemory(3, 4, FIELDS), nn.Session(backend), [[], [], []]
    index, mask = nn.Input((None,), dtype="int32"), nn.Input((3,), dtype="bool")
    step, episodes, length = inputs(None), inputs(None, None), nn.Input((None,), dtype="int32")
    read = session.function([], memory.read())
    actions = {
        (name, rows.dtype): session.function([rows, *given], updates=method(*given, rows))
        for name, method, given in [
            ("append", memory.append, [step]),
            ("replace", memory.replace, [episodes, length]),
            ("clear", memory.clear, []),
        ]
        for rows in (index, mask)
    }
    refused = 0
    for name in rng.choice(["append", "replace", "clear"], 60, p=[0.7, 0.15, 0.15]):
        chosen, masked = rng.permutation(3)[:2], rng.random() < 0.5
        ids, lengths = rng.integers(1, 99, (3, 3)), rng.integers(0, 4, 3)
        rows, given = (np.isin(range(3), chosen), range(3)) if masked else (chosen, chosen)
        fed = {"append": values(ids[given, 0]), "replace": (*values(ids[given]), lengths[given]), "clear": ()}[name]
        run = actions[name, "bool" if masked else "int32"]
        if name == "append" and any(len(lists[i]) == 4 for i in chosen):
            refused += 1
            with pytest.raises(CheckError, match="longer than the capacity 4"):
                run(rows, *fed)
        else:
            run(rows, *fed)
            for i in chosen:
                lists[i] = {"append": [*lists[i], ids[i, 0]], "replace": list(ids[i, : lengths[i]]), "clear": []}[name]
        padded = np.array([each + [0] * (4 - len(each)) for each in lists])
        close(read(), (dict(zip(FIELDS, values(padded), strict=True)), padded > 0), 0)
    assert refused


def test_all_rows_at_once_and_reading_some():
    memory, session = EpisodeMemory(2, 3, {"r": ((), "float32")}), nn.Session("numpy")
    session.run(updates=memory.replace({"r": [[1, 2], [3, 4]]}, [2, 1]))
    session.run(updates=memory.append({"r": [5, 6]}))
    close(session.run(memory.read([1])), ({"r": np.array([[3, 6, 0]])}, np.array([[True, True, False]])))
    session.run(updates=memory.clear())
    assert not session.run(memory.length).any()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, m: ReplayBuffer(0, FIELDS, "other"), "capacity"),
        (lambda b, m: ReplayBuffer(4, {"x": (2, 3)}, "other"), r"\(shape, dtype\)"),
        (lambda b, m: b.add({"a": [1]}), "'b'"),
        (lambda b, m: b.add({"a": [1, 2], "b": [3]}), r"'b' must have shape \(2,\)"),
        (lambda b, m: b.add({"a": 1, "b": 2}), "'a' must have shape"),
        (lambda b, m: b.add({"a": [0.5], "b": [1]}), "0.5"),
        (lambda b, m: m.append({"a": [1]}), r"'a' must have shape \(2,\)"),
        (lambda b, m: m.append({"a": [1, 2]}, [1, 1]), "given twice"),
        (lambda b, m: m.append({"a": [1]}, [2]), "row 2 is outside"),
        (lambda b, m: m.append({"a": [1]}, 0), "list of row numbers"),
        (lambda b, m: m.replace({"a": [[1, 2, 3, 4]]}, [2], [0]), "must fit the shape"),
        (lambda b, m: m.replace({"a": [[1, 2]]}, [3], [0]), "beyond the given steps"),
        (lambda b, m: m.replace({"a": [[1, 2]]}, [-1], [0]), "negative"),
    ],
)
def test_mistakes_are_named(build, message):
    buffer, memory = ReplayBuffer(4, dict.fromkeys("ab", ((), "int32"))), EpisodeMemory(2, 3, {"a": ((), "int32")})
    with pytest.raises(nn.Error, match=message):
        nn.Session("numpy").run(updates=build(buffer, memory))


def test_fields_of_different_lengths_are_refused_at_the_call():
    batch = inputs(None)
    add = nn.Session("numpy").function(batch, updates=ReplayBuffer(4, FIELDS).add(batch))
    with pytest.raises(nn.Error):
        add(*values([1, 2])[:2], [True])
