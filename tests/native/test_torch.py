"""`nn.to_torch` under PyTorch's autograd, optimizers, transforms and compiler."""

import copy
import pickle

import numpy as np
import pytest
import torch

import nnwrap as nn
from nnwrap import layers as L
from tests.helpers import close
from tests.native.models import batch, mlp, penalty_gradients, reference, tagger


def tensors(x):
    return {name: torch.tensor(array) for name, array in x.items()}


def step(module, x, call=None):
    module.zero_grad()
    logits = (module if call is None else call)(tensors(x), key=7)["logits"]
    logits.square().sum().backward()
    return [logits.detach(), dict(module.named_buffers()), {name: w.grad for name, w in module.named_parameters()}]


def test_each_shape_gives_the_networks_values_gradients_and_state():
    net = tagger()
    module = nn.to_torch(net)
    for i, shape in enumerate([(4, 5), (3, 8), (2, 3), (5, 9), (4, 5)]):  # the later ones share one lowering
        expected = reference(net, batch(*shape, i))
        close(step(module, batch(*shape, i)), expected, 2e-5)
        net.set_parameters(module.get_parameters())
    close(module.eval().requires_grad_(False)(**tensors(batch())), net.predict(batch()), 1e-5)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_it_compiles_as_one_graph(compiler):
    net = tagger()
    module = nn.to_torch(net)
    compiled = torch.compile(module, fullgraph=True, backend=compiler)
    for shape in [(4, 5), (3, 6)][: 1 + (compiler == "aot_eager")]:
        expected = reference(net, batch(*shape))
        close(step(module, batch(*shape), compiled), expected, 2e-5)
        net.set_parameters(module.get_parameters())


def test_it_trains_in_a_plain_loop_and_comes_back_as_a_file(tmp_path, rng):
    x = rng.normal(size=(64, 3)).astype("float32")
    module = nn.to_torch(L.Dense(2, scope="a.b"), (None, 3), seed=0)
    model = torch.nn.Sequential(module, torch.nn.LeakyReLU(1.0, inplace=True))
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(100):
        optimizer.zero_grad()
        (model(torch.tensor(x)) - torch.tensor(x[:, :2])).square().mean().backward()
        optimizer.step()
    module.to_network().save(tmp_path / "trained.h5")
    close(nn.load(tmp_path / "trained.h5", "numpy").predict(x), x[:, :2], 1e-4)


def test_second_derivatives_and_torch_func_follow_nnwraps_own_rules(rng):
    net, x = mlp(), rng.normal(size=(5, 3))
    module, leaf = nn.to_torch(net), torch.tensor(x, requires_grad=True)
    [slope] = torch.autograd.grad(module(leaf).sum(), leaf, create_graph=True)
    slope.square().sum().backward()
    weights = dict(module.named_parameters())
    close({name: w.grad for name, w in weights.items()}, penalty_gradients(net, x))
    of_row = torch.func.grad(lambda weights, row: torch.func.functional_call(module, weights, row[None]).sum())
    each = torch.func.vmap(of_row, (None, 0))({name: w.detach() for name, w in weights.items()}, torch.tensor(x))
    close([g.sum(0) for g in each.values()], torch.autograd.grad(module(leaf).sum(), list(weights.values())))


def test_an_unused_output_adds_nothing_to_the_gradient():
    module, x = nn.to_torch(L.Anonymous("[x * 2, sqrt(x)]"), (None,)), torch.zeros(2, requires_grad=True)
    module(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_it_has_what_the_network_froze_pruned_and_penalizes():
    net = tagger()
    net.freeze("norm")
    mask = net.prune("conv/filter", 0.5)["conv/filter"]
    module = nn.to_torch(net)
    before = module.get_parameters()
    (module(tensors(batch()))["logits"].sum() + sum(module.losses)).backward()
    assert module.losses[0].item() == pytest.approx(
        net.session.run(nn.regularizers.penalties(net.model["head"].get_parameters_to_train()))[0]
    )
    torch.optim.SGD(module.parameters(), 1).step()
    twin = copy.deepcopy(module)
    module.apply_constraints()
    after = module.get_parameters()
    assert all(np.array_equal(after[name], before[name]) for name in after if name.startswith("norm/"))
    assert np.array_equal(after["conv/filter"] != 0, mask) and after["head/weight"].min() == 0
    assert twin.get_parameters()["head/weight"].min() < 0


def test_draws_follow_pytorchs_seed_and_mode_and_autocast_is_honoured():
    module, x = nn.to_torch(L.Block([L.Dense(50), L.Dropout(0.5)]), (None, 9), seed=0), torch.randn(3, 9)
    draws = [(torch.manual_seed(seed), module(x))[1] for seed in (0, 0, 1)]
    assert draws[0].equal(draws[1]) and not draws[0].equal(draws[2])
    made = [(torch.manual_seed(0), nn.to_torch(L.Dense(2), (None, 9)).get_parameters())[1] for _ in range(2)]
    close(*made, 0)
    exact = module.eval()(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert 0 < (module(x.bfloat16()) - exact).abs().max() < 0.05


def test_mistakes_are_named():
    net = tagger()
    module, x = nn.to_torch(net), tensors(batch())
    for call, message in [
        (lambda: module(x | {"ids": x["ids"] + 11}), "the id .* is outside the range 0 to 10"),
        (lambda: module(x | {"ids": x["ids"].float()}), "'ids' takes int64, got float32"),
        (lambda: module(x["ids"]), "takes the inputs"),
        (lambda: module(x["ids"], ids=x["ids"]), "takes the inputs"),
        (lambda: nn.to_torch(L.OneHot(3), np.zeros(1, "int32"))(torch.tensor([2**32])), "does not fit int32"),
        (lambda: module(batch()), "takes PyTorch tensors"),
        (lambda: module(x["ids"][0], x["mask"]), "takes shape"),
        (lambda: copy.deepcopy(module).double()(x), "was built in float32"),
        (lambda: pickle.dumps(module), "cannot be pickled"),
        (lambda: nn.to_torch(L.Dense(2)), "needs an input_shape"),
        (
            lambda: net.import_torch(module.state_dict()),
            "set_parameters",
        ),  # its layouts are not those of PyTorch's own modules
    ]:
        with pytest.raises(nn.Error, match=message):
            call()
