"""Each mistake gives its file, line and column, its layer, and a repair."""

import pytest

import nnwrap as nn
from nnwrap.training.loading import check

START = "input: {shape: [null, 4]}\nlayers:\n  - Dense: {n_nodes: 4, scope: first}\n"

# What follows START, the line and column, the layer, and words of the message.
LAYERS = [
    ("  - Dens: {n_nodes: 2}", "4:5", None, "Did you mean 'Dense'"),
    ("  - Flaten", "4:5", None, "Did you mean 'Flatten'"),
    ("  - typename: Dens\n    args: {}", "4:5", None, "Did you mean 'Dense'"),
    ("  - Dense", "4:5", "Dense", "needs 'n_nodes'"),
    ("  - Conv2D: {n_filters: 2, filtre_size: 5}", "4:28", "Conv2D", "Did you mean 'filter_size'"),
    ("  - Dense:\n      scope: head\n      n_nodes: 2.5", "6:7", "head", "must be a whole number (at least 1)"),
    ("  - Dense: {n_nodes:2}", "4:13", "Dense", "Put a space after the colon"),
    ("  - Dense:\n    n_nodes: 2", "4:5", None, "Indent the arguments"),
    ("  - Dense: {n_nodes: 2, activation: rleu}", "4:25", "Dense", "Did you mean 'relu'"),
    ("  - Dense: {n_nodes: 2, with_bias: maybe}", "4:25", "Dense", "true or false"),
    ("  - Dense: {n_nodes: 2, initializers: {weight: Xavir}}", "4:40", "Dense", "Did you mean"),
    ("  - Dense: {n_nodes: 2, initializers: {wieght: Xavier}}", "4:5", "Dense", "Did you mean 'weight'"),
    ("  - Dense:\n      n_nodes: 2\n      n_nodes: 3", "6:7", None, "model.yaml:5:7. Remove one"),
    ("  - Dense: {n_nodes: 2, scope: first}", "4:5", "first", "model.yaml:3:5. Choose another"),
    ("  - Dense: {n_nodes: 2, scope: a//b}", "4:5", "a//b", "cannot be a name"),
    ("  - Reshape:\n      shape: (-1, 2)", "5:7", "Reshape", "square brackets"),
    ("  - Conv2D: {n_filters: 2, filter_size: 3}", "4:5", "Conv2D", "Reshape can add an axis"),
    ("  - ReLU\n" * 10 + "  - NHWC2NCHW", "14:5", "NHWC2NCHW", ""),
    ("  - Repeat:\n      times: 2\n      layers:\n        - Add", "7:11", "Repeat/0/Add", "input: [previous, other]"),
    ("  - Residual: {layers: [Dense: {n_nodes: 3}]}", "4:5", "Residual", "add a `shortcut`"),
    ("  - Add: {input: [previous, frist]}", "4:29", "Add", "Did you mean 'first'"),
    ("  - ReLU: {input: [first, first]}", "4:5", "ReLU", "takes the inputs (x)"),
    ("  - Anonymous: {exp: x, input: {self: first}}", "4:5", "Anonymous", "Rename it"),
    ("  - Dense: {n_nodes: 2, parameters: {weight: first/weight}}", "4:5", "Dense", "needs shape (4, 2)"),
    ("  - Dense: {n_nodes: 4, parameters: {weight: first/wieght}}", "4:38", "Dense", "Did you mean 'first/weight'"),
    ("  - Reuse: {layer: frist}", "4:5", "Reuse", "Did you mean 'first'"),
    ("  - Block: {scope: b, layers: [Reuse: {layer: b}]}", "4:32", "b/Reuse", "inside itself"),
    ("  - Anonymous: {exp: sqr(x)}", "4:5", "Anonymous", "Did you mean 'sqrt'"),
    ("  - Dense: {n_nodes: {width}}", "4:13", None, "--set width=VALUE"),
    ("  - Anonymous: {exp: x * {n}}", "4:26", None, "must be quoted"),
    ("\t- ReLU", "4:1", None, "spaces, not tabs"),
    ("  - *block", "4:5", None, "no anchor &block"),
    ("  - !!python/name:os.getcwd ''", "4:5", None, "plain data"),
    ("---\nlayers: []", "5:1", None, "one document"),
    ("trian: {cost: MSE}", "4:1", None, "Did you mean 'train'"),
    ("output: [first, second]", "4:17", None, "nothing earlier is named 'second'"),
    ("output: [first, 1]", "4:1", None, "must be tensors"),
    ("  - SSE: {input: [first, null]}", "4:26", "SSE", "expected a name"),
    ("```", "4:1", None, "Remove the ``` lines"),
    ("train:\N{NO-BREAK SPACE}\n  cost: MSE", "5:7", None, "no-break space"),
    ("train: {epochs: '10'}", "4:9", None, "without quotes"),
    ("  - Sparsemax", "4:5", None, "--import FILE.py"),
    ("dtype: float31", "4:1", None, "float32"),
    ("settings: {n: 1}", "4:12", None, "no placeholder uses the setting 'n'"),
    ("train:\n  cost: MSE\n  epocs: 2", "6:3", None, "Did you mean 'epochs'"),
    ("train:\n  cost: MSE\n  optimizer: Adan", "6:3", None, "Did you mean 'Adam'"),
]
GRAPH = "typename: Graph\nargs:\n  node_configs:\n    - typename: ReLU\n      input_config:\n        "
FILES = [
    ("input: {shape: [null, -2]}\nlayers: []", "1:9", None, "at least 0"),
    ("input: {shape: [2], dtype: flaot32}\nlayers: []", "1:21", None, "float32"),
    ("input:\n  a: [2]\n  b: 3\nlayers: []", "3:3", None, "an input is written as"),
    ("input: {a: [2], b: [2]}\nlayers: [ReLU]", "2:10", "ReLU", "Choose one, as in `input: a`"),
    ("input: [2]\nlayer: [ReLU]", "2:1", None, "Did you mean 'layers'"),
    ("input: [2]\nlayers:\n  Dense: {n_nodes: 2}", "2:1", None, "Begin each with a dash"),
    ("args: {model_configs: [{name: a, layers: []}]}", "1:1", None, "needs `typename`"),
    ("args: {}\ntypename: Sequentail", "2:1", None, "Did you mean 'Sequential'"),
    ("typename: Container\nargs:\n  model_configs:\n    - layers: []", "4:7", None, "needs a `name`"),
    (GRAPH + "typename: Tensor\n        name: x", "6:9", "ReLU", "no tensor named 'x'"),
    (GRAPH + "name: x\n        typename: Tensr", "7:9", "ReLU", "Did you mean 'Tensor'"),
]


@pytest.mark.parametrize("text, place, layer, words", [(START + text, *rest) for text, *rest in LAYERS] + FILES)
def test_mistake(text, place, layer, words, model_file):
    path = model_file(text + "\n")
    with pytest.raises(nn.Error) as caught:
        check(path)
    assert str(caught.value).startswith(f"{path}:{place}: " + (f"layer {layer}: " if layer else ""))
    assert words in str(caught.value)
