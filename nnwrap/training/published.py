"""`nn.pretrained`: a Network of a published model."""

import os
from typing import Any

from nnwrap import storage
from nnwrap.core import settings
from nnwrap.errors import ConfigError, located
from nnwrap.graph import names
from nnwrap.hub import Pretrained
from nnwrap.hub.processing import published_layers, whole_model
from nnwrap.hub.source import Source
from nnwrap.storage.contents import FilePath
from nnwrap.training import adapters
from nnwrap.training.loading import defined_network
from nnwrap.training.network import Network


def _adapted(name: str, revision: str | None, adapter: FilePath, session: dict[str, Any]) -> Network:
    contents = storage.read_file(adapter)
    with located(str(adapter)):
        adapters.lora_of(contents)
        net = defined_network(adapter, contents, session)
        if len(layers := published_layers(net.model)) != 1:
            raise ConfigError("its base is not one published model. Load that base, and call load_adapter.")
    layers[0].read_from(Source(name, revision or (layers[0].revision if name == layers[0].name else None)))
    net.load_adapter(adapter)
    return net


def pretrained(
    name: FilePath,
    backend: str | None = None,
    *,
    head: bool | str = True,
    n_labels: int | None = None,
    revision: str | None = None,
    config: dict[str, Any] | None = None,
    dtype: str | None = None,
    adapter: FilePath | None = None,
    seed: int | None = None,
    device: str | None = None,
    **options: Any,
) -> Network:
    """A Network of a published model, from its name on the Hugging Face Hub or its folder.

    It takes texts, images or sounds, or arrays under the publisher's names. `head`, `n_labels`, `revision` and `config`
    are those of the Pretrained layer, and `options` those of a `train` section. The weights are held as `dtype`, by
    default float32. With `adapter`, a file from `save_adapter`, it is the network that was trained on this base.
    """
    session: dict[str, Any] = {"backend": backend, "seed": seed, "device": device}
    if adapter is not None:
        if head is not True or n_labels or config or dtype:
            raise ConfigError("an adapter has its own head, config and dtype, so give none")
        net = _adapted(os.fspath(name), revision, adapter, session)
        net.configure(**options)
        return net
    with names.Namespace(), settings.using(dtype=dtype or settings.get_dtype(), conv_format="NCHW"):
        layer = Pretrained(os.fspath(name), head, n_labels=n_labels, revision=revision, config=config, scope="")
        model = whole_model(layer)
    net = Network(model, **session, **options)
    net.session.initialize(net.train_state.variables)
    return net
