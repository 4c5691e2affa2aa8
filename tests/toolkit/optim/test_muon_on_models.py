"""Which step Muon gives each weight of a model, against NumPy and lists of names."""

from fnmatch import fnmatchcase
from functools import partial

import numpy as np
import pytest
import timm
import torch
import transformers
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from tests.modules import trainer
from tests.optimizer_cases import assert_same, parameters, take_steps
from tests.reference import optimizers as reference
from toolkit import Optimization, OptimizerMixin, Rule, param_groups
from toolkit.optim import Muon
from toolkit.support.group_roles import roles_in

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2}
CONFIGS = {
    "GPT-2": partial(transformers.GPT2Config, **SIZES, n_positions=16),
    "Llama": partial(transformers.LlamaConfig, **LLAMA),
    "Mixtral": partial(transformers.MixtralConfig, **LLAMA, num_local_experts=3),
}
FOR_ADAMW = ("*.wte.*", "*.wpe.*", "*.embed_tokens.*", "*.lm_head.*")
SETTINGS = {"lr": 0.01, "weight_decay": 0.1}


class Expected(OptimizerMixin, LightningModule):
    """Beside each step, the reference takes its own from the same gradients."""

    def __init__(self, config, rules):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_config(
            config, experts_implementation="eager"
        ).double()
        self.optimization = Optimization(partial(Muon, **SETTINGS), rules=rules)
        self.expected = {name: p.detach().numpy().copy() for name, p in self.named_parameters()}
        self.states, self.splits_qkv = {}, bool(rules)

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def on_before_optimizer_step(self, optimizer):
        for name, param in self.named_parameters():
            axis, count = 0, len(param) if ".experts." in name else 1
            if self.splits_qkv and name.endswith("c_attn.weight"):
                axis, count = 1, 3  # GPT-2 has a column for each output
            adapt = not any(fnmatchcase(name, pattern) for pattern in FOR_ADAMW)
            settings = (
                SETTINGS | {"weight_decay": 0} if param.ndim < 2 or "wpe" in name else SETTINGS
            )
            sides = (
                np.split(side, count, axis) for side in (self.expected[name], param.grad.numpy())
            )
            for part, (w, g) in enumerate(zip(*sides, strict=True)):
                w, g = (w[0], g[0]) if param.ndim == 3 else (w, g)
                state = self.states.setdefault((name, part), {})
                w[...] = reference.muon(w, g, state, adapt=adapt, **settings)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("family", [*CONFIGS, "GPT-2 in blocks"])
def test_language_models_reach_the_references_weights(family, tied):
    rules = [Rule("*.c_attn.weight", options={"blocks": 3})] if "blocks" in family else []
    module = Expected(CONFIGS[family.split()[0]](tie_word_embeddings=tied), rules)
    trainer(max_epochs=1).fit(module, DataLoader(torch.randint(50, (16, 12)), 4))
    assert ("model.lm_head.weight" in module.expected) != tied
    assert any(w.ndim == 3 for w in module.expected.values()) == (family == "Mixtral")
    for name, param in module.named_parameters():
        np.testing.assert_allclose(param.detach(), module.expected[name], rtol=0, atol=1e-9)


def roles(model, *rules):
    groups = param_groups(model, rules)
    names = {param: name for name, param in model.named_parameters()}
    return {names[param]: role for group in groups for param, role in roles_in(group).items()}


def layers(**modules):
    return nn.ModuleDict(modules)


def test_a_head_is_found_by_its_size_where_no_model_names_it():
    blocks = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    head_first = layers(out=nn.Linear(8, 30), table=nn.Embedding(30, 8), blocks=blocks)
    assert roles(head_first) == {"out.weight": "head", "table.weight": "embedding"}
    as_wide_as_its_blocks = layers(table=nn.Embedding(8, 8), blocks=blocks, out=nn.Linear(8, 8))
    assert roles(as_wide_as_its_blocks) == {"out.weight": "head", "table.weight": "embedding"}
    assert roles(layers(pos_emb=nn.Embedding(8, 8), blocks=blocks)) == roles(blocks) == {}


def test_classifiers_of_timm_and_transformers_are_heads():
    assert roles(timm.create_model("test_vit")) == {"head.weight": "head"}
    assert roles(timm.create_model("test_vit", num_classes=0)) == {}
    classifier = transformers.LlamaForSequenceClassification(CONFIGS["Llama"](num_labels=3))
    assert roles(classifier) == {"model.embed_tokens.weight": "embedding", "score.weight": "head"}
    assert "score.weight" not in roles(classifier, Rule("score.*", adapt=True))


def test_a_convolution_is_no_stack():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3))
    model = layers(plain=nn.Conv1d(4, 4, 3), normed=normed, up=nn.ConvTranspose1d(4, 4, 3))
    model.experts = nn.Parameter(torch.ones(4, 4, 3))
    assert roles(model) == {"experts": "stack"}


@pytest.mark.parametrize(
    ("shape", "options", "matrices"),
    [
        ((12, 5), {"blocks": 3}, lambda w: w.chunk(3)),
        ((6, 3, 2, 2), {"blocks": 2}, lambda w: w.chunk(2)),
        ((3, 4, 5), {"stack": True}, lambda w: w.unbind()),
        ((2, 6, 5), {"stack": True, "blocks": 2}, lambda w: w.reshape(4, 3, 5).unbind()),
    ],
)
def test_blocks_and_stacks_step_as_their_matrices_would_apart(shape, options, matrices):
    (whole,) = parameters(shape, dtype=torch.float64)
    if whole.ndim == 4:
        whole.data = whole.data.contiguous(memory_format=torch.channels_last)
    apart = [nn.Parameter(matrix.detach().clone()) for matrix in matrices(whole)]
    optimizers = Muon([{"params": [whole], **options}], **SETTINGS), Muon(apart, **SETTINGS)
    for seed in range(2):
        take_steps(optimizers[0], [whole], [seed])
        for param, grad in zip(apart, matrices(whole.grad), strict=True):
            param.grad = grad.clone()
        optimizers[1].step()
    assert_same(matrices(whole), apart, 1e-12)


def test_a_rule_can_say_that_a_tensor_is_no_stack():
    model = nn.ParameterDict({"kernel": parameters((3, 4, 5))[0]})
    take_steps(Muon(flat := parameters((3, 4, 5))), flat, [0])
    groups = param_groups(model, [Rule("kernel", options={"stack": False})])
    take_steps(Muon(groups), [model.kernel], [0])
    assert_same([model.kernel], flat)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"blocks": 3}, "the 8 outputs of parameter 'weight'"),
        ({"blocks": 0}, "blocks must"),
        ({"blocks": 2.0}, "blocks must"),
        ({"stack": "yes"}, "stack must"),
    ],
)
def test_bad_blocks_are_errors(options, cause):
    with pytest.raises(ValueError, match=cause):
        Muon(param_groups(nn.Linear(6, 8), [Rule("weight", options=options)]))


def test_blocks_for_another_optimizer_are_an_error():
    module = Expected(CONFIGS["GPT-2"](), [Rule("*.c_attn.weight", options={"blocks": 3})])
    module.optimization.optimizer = torch.optim.AdamW
    with pytest.raises(ValueError, match="a rule sets blocks"):
        trainer(max_epochs=1).fit(module, DataLoader(torch.randint(50, (4, 12)), 4))
