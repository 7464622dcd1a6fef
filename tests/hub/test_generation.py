"""Generation against running the whole model again for each token."""

import json

import numpy as np
import pytest

import nnwrap as nn
from nnwrap.cli import main
from nnwrap.errors import ConfigError, FeedError
from nnwrap.generation.sampling import Generation
from tests.hub.checkpoints import VOCABULARY, publish

ATTENTION = "{MultiHeadAttention: {n_heads: 2, causal: true}}"
SEQUENCES = "{n_nodes: 8, return_sequences: true}"
BODIES = {  # each with whether it can keep a cache
    f"{{PositionEmbedding: {{max_length: 200}}}}, {{Residual: {{layers: [LayerNormalization, {ATTENTION}]}}}}": True,
    "{MultiHeadAttention: {n_heads: 4, n_key_value_heads: 2, causal: true, rotary_base: 50, window: 6}}, Dropout": True,
    f"{{LSTM: {SEQUENCES}}}, {ATTENTION}, {{GRU: {SEQUENCES}}}": True,
    "{Conv1D: {n_filters: 8, filter_size: 3, padding: causal}}": False,
    f"{ATTENTION}, {{Anonymous: {{exp: 'cumsum(x, 1)'}}}}": False,
    "{MultiHeadAttention: {n_heads: 2}}": False,
    "{GRU: {n_nodes: 8}}": False,
}


def own_model(model_file, body, backend, length="null", last=""):
    start = "{Embedding: {n_tokens: 23, size: 8}}"
    text = (
        f"input: {{shape: [null, {length}], dtype: int64}}\nlayers: [{start}, {body}, {{Dense: {{n_nodes: 23}}}}{last}]"
    )
    net, rng = nn.load(model_file(text), backend, seed=0), np.random.default_rng(1)
    net.set_parameters({name: rng.normal(0, 0.6, x.shape) for name, x in net.get_parameters().items()})
    return net


def by_rerunning(net, prompt, count, window=1000):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(net.predict(np.array([ids[-window:]])).reshape(-1, 23)[-1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize("body", BODIES)
def test_a_users_own_model_generates_what_it_predicts(body, model_file, rng):
    backend = nn.settings.BACKENDS[list(BODIES).index(body) % 4] if BODIES[body] else "numpy"
    net, plain = own_model(model_file, body, backend), own_model(model_file, body, "numpy")
    for lengths in [(1, 7, 3), (2, 140, 5)]:
        prompts = [rng.integers(0, 23, length).tolist() for length in lengths]
        assert net.generate(prompts, max_new_tokens=6) == [by_rerunning(plain, prompt, 6) for prompt in prompts]
    assert net.generator._can_cache == BODIES[body]


def test_one_seed_gives_one_text_on_every_backend(model_file):
    options, body = {"max_new_tokens": 20, "temperature": 1.5, "top_k": 12, "top_p": 0.95}, next(iter(BODIES))
    nets = [own_model(model_file, body, backend) for backend in (*nn.settings.BACKENDS, "onnxruntime")]
    first, *others = (net.generate([[1, 2], [3]], seed=5, **options) for net in nets)
    assert others == [first] * 4 and len(set(first[0])) > 3
    assert nets[0].generate([1, 2], seed=5, **options) == first[0]
    assert nets[0].generate([1, 2], **options) != nets[0].generate([1, 2], **options)


def test_samples_follow_the_formula(rng):
    shares = np.array([0.05, 0.4, 0.1, 0.3, 0.15])
    for options, weights in [
        ({"temperature": 0.5}, shares**2),
        ({"top_k": 2}, shares * [0, 1, 0, 1, 0]),
        ({"top_p": 0.8}, shares * [0, 1, 0, 1, 1]),
        ({"top_p": 0.0}, shares * [0, 1, 0, 0, 0]),
    ]:
        choose = Generation(**options).choose
        counts = np.bincount([choose(np.log(shares), rng) for _ in range(3000)], minlength=5)
        np.testing.assert_allclose(counts / 3000, weights / weights.sum(), atol=0.03)
        assert not counts[weights == 0].any()


def test_stops_streams_and_limits(model_file):
    body = f"{{PositionEmbedding: {{max_length: 10}}}}, {ATTENTION}"
    net = own_model(model_file, body, "numpy", last=", Softmax")
    whole = net.generate([4, 5])
    assert whole == by_rerunning(net, [4, 5], 9)
    assert net.generate([4, 5], stop=whole[3]) == whole[: whole.index(whole[3]) + 1]
    streams = [net.generate(prompt, stream=True) for prompt in ([4, 5], [6, 7])]
    assert list(zip(*streams, strict=True)) == list(zip(whole, net.generate([6, 7]), strict=True))
    assert net.generate([[4, 5]] * 19) == [whole] * 19 and net.generate([4], max_new_tokens=0) == []
    with pytest.raises(FeedError, match="slide=True"):
        net.generate([4, 5], max_new_tokens=15)
    slid = by_rerunning(net, [4, 5], 15, window=10)
    assert net.generate([4, 5], max_new_tokens=15, slide=True) == slid
    fixed = own_model(model_file, body, "numpy", length=10)
    assert fixed.generate([4, 5]) == whole and fixed.generate([4, 5], max_new_tokens=15, slide=True) == slid
    for prompt, message in [("text", "no tokenizer"), ([[]], "one or more"), ([[0.5]], "integer")]:
        with pytest.raises(FeedError, match=message):
            net.generate(prompt)


def test_text_and_chat(tmp_path, capsys):
    publish(tmp_path, "LlamaForCausalLM")
    words = ["[PAD]", "[UNK]", "[SEP]", "[CLS]", "user", *(f"w{i}" for i in range(VOCABULARY - 5))]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    template = "{% for m in messages %}{{ m.role }} {{ m.content }}{{ eos_token }}{% endfor %} w9"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "eos_token": "[SEP]"}))
    net = nn.pretrained(tmp_path, "numpy")

    def text_after(ids):
        return "".join(f" {words[i]}" for i in net.generate(ids, max_new_tokens=8) if i > 3)

    text = net.generate("w1 w2", max_new_tokens=8)
    assert text == text_after([3, 6, 7, 2]) and len(text.split()) > 4
    stop = text[8:14]
    pieces = list(net.generate("w1 w2", max_new_tokens=8, stop=stop, stream=True))
    assert "".join(pieces) == text[: text.index(stop)]
    answer = net.generate([{"role": "user", "content": "w1"}], max_new_tokens=8)
    assert answer == text_after([4, 6, 2, 14]).strip()
    assert not main(["generate", str(tmp_path), "w1", "--chat", "--max-new-tokens", "8", "--backend", "numpy"])
    assert capsys.readouterr().out == answer + "\n"
    with pytest.raises(FeedError, match="frame"):
        net.generate([{"role": "user", "content": "w1 [SEP] user"}])
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(ConfigError, match="unsafe"):
        nn.pretrained(tmp_path, "numpy").generate([{"role": "user", "content": "w1"}])
