"""A checkpoint, an export or the config beside them may come from a stranger."""

import io
import json
import shutil
import socket
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import yaml

from recipes.encoder import Encoder
from recipes.export import export
from recipes.fit import fit
from recipes.methods import SimCLR
from tests.images import runner_for, tiny
from tests.modules import trainer
from tests.optimizer_cases import assert_same
from tests.pipelines import Pipeline  # noqa: F401  (imported, so that a file may name it)
from tests.processes import ROOT
from toolkit import Refusal

RELEASED = ROOT / "tests/released/0.1.0"
TOUCH = {"class_path": "subprocess.Popen", "init_args": {"args": ["touch", "touched"]}}
NOT_IMPORTED = {"class_path": "strangers.Thing"}


def resume(path):
    return runner_for([f"--ckpt_path={path}", "--trainer.max_steps=5"])


def start_from(path):
    return runner_for(["--config=cifar10/finetune", f"--model.pretrained={path}"])


def under_a_trainer(path):
    cli = runner_for([f"--config={RELEASED / 'config.yaml'}"])
    trainer(max_steps=5).fit(cli.model, cli.datamodule, ckpt_path=path, weights_only=True)


def from_memory(path):
    return SimCLR.load_from_checkpoint(io.BytesIO(Path(path).read_bytes()))


OPENINGS = [
    Encoder.load,
    SimCLR.load_from_checkpoint,
    from_memory,
    resume,
    start_from,
    under_a_trainer,
]


@pytest.fixture(autouse=True)
def nothing_runs_and_nothing_connects(monkeypatch):
    Path("strangers.py").write_text("open('touched', 'w').close()\nclass Thing: ...")
    Path("more").write_text(json.dumps(NOT_IMPORTED))
    monkeypatch.syspath_prepend(Path.cwd())
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address) or [])
    yield
    assert not Path("touched").exists() and "strangers" not in sys.modules and not attempts


@pytest.fixture
def checkpoint():
    return torch.load(RELEASED / "last.ckpt", weights_only=True)


def saved(checkpoint):
    torch.save(checkpoint, "theirs.ckpt")
    return "theirs.ckpt"


MODEL_SETTINGS = [
    {"backbone_args": {"x": TOUCH}},
    {"backbone_args": {"x": json.dumps(TOUCH)}},
    {"backbone_args": {"optimizer": {"class_path": "torch.optim.SGD"}}},
    {"backbone_args.x": TOUCH},
    {"backbone": "strangers.Thing"},
    {"backbone": NOT_IMPORTED},
    {"backbone": json.dumps(NOT_IMPORTED)},
    {"backbone": "torchmetrics.image.LearnedPerceptualImagePatchSimilarity"},
    {"backbone": "recipes.methods.SimCLR"},
    {"optimization": {"optimizer": "os.system"}},
    {"optimization": {"optimizer": "torch.optim.optimizer.torch.load"}},
    {"optimization": {"optimizer": NOT_IMPORTED}},
    {"optimization": {"optimizer": "more"}},
    {"optimization": {"optimizer": "https://example.invalid/more.yaml"}},
    {"optimization": {"optimizer": {"class_path": "torch.nn.Linear"}}},
    {
        "optimization": {
            "optimizer": {"class_path": "torch.optim.SGD", "dict_kwargs": {"lr": TOUCH}}
        }
    },
    {"optimization": '{"optimizer": "os.system"}'},
    {"optimization": {"rules": [{"match": "strangers.Thing"}]}},
]


@pytest.mark.parametrize("change", MODEL_SETTINGS, ids=str)
def test_a_models_settings_name_no_code_wherever_they_are_stored(checkpoint, change):
    settings = yaml.safe_load(checkpoint["callbacks"]["RunFolder"]["config"])
    settings["model"]["init_args"] |= change
    checkpoint["hyper_parameters"] |= change
    checkpoint["callbacks"]["RunFolder"]["config"] = yaml.safe_dump(settings)
    for opening in (SimCLR.load_from_checkpoint, resume):
        with pytest.raises(Refusal, match=r"may not bring in code|is no name"):
            opening(saved(checkpoint))
    assert_refused_beside_a_checkpoint(settings, r"may not bring in code|is no name")


def assert_refused_beside_a_checkpoint(settings, cause):
    Path("run").mkdir()
    Path("run/config.yaml").write_text(yaml.safe_dump(settings))
    with pytest.raises(Refusal, match=cause):
        runner_for(["--run_dir=run"])
    shutil.copy(RELEASED / "last.ckpt", "run")
    for option in ("--ckpt_path=run/last.ckpt", "--run_dir=run"):
        with pytest.raises(Refusal, match=cause):
            runner_for([option])


@pytest.mark.parametrize(
    "change",
    [
        {"config": ["more"]},
        {"trainer.callbacks": NOT_IMPORTED},
        {"model": NOT_IMPORTED},
        {"model.backbone": NOT_IMPORTED},
        {"model.init_args.backbone_args": {"x": TOUCH}},
        {"data": NOT_IMPORTED},
        {"data": {"class_path": "tests.pipelines.Pipeline", "data_dir": json.dumps(TOUCH)}},
        {"knn": "more"},
        {"data": {"views": [TOUCH]}},
        {"trainer": {"callbacks": [NOT_IMPORTED]}},
        {
            "trainer": {
                "callbacks": [{"class_path": "ModelCheckpoint", "init_args": {"dirpath": "."}}]
            }
        },
        {
            "trainer": {
                "callbacks": {"class_path": "ModelCheckpoint", "init_args": {"filename": "../x"}}
            }
        },
        {"trainer": {"logger": "WandbLogger"}},
        {"trainer": {"logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "s3://b"}}}},
        {
            "trainer": {
                "strategy": {
                    "class_path": "DDPStrategy",
                    "init_args": {"ddp_comm_hook": "os.system"},
                }
            }
        },
    ],
    ids=str,
)
def test_nor_do_a_runs_other_settings(change):
    settings = yaml.safe_load((RELEASED / "config.yaml").read_text()) | change
    assert_refused_beside_a_checkpoint(settings, "may not bring in code.*--config")


@pytest.mark.parametrize("place", ["init_args", "dict_kwargs"])
def test_a_config_that_is_only_found_fetches_no_weights(place):
    settings = yaml.safe_load((RELEASED / "config.yaml").read_text())
    settings["model"].setdefault(place, {})["pretrained"] = True
    Path("config.yaml").write_text(yaml.safe_dump(settings))
    with pytest.raises(Refusal, match=r"pretrained.*--config"):
        runner_for(["--run_dir=."])


def test_lightnings_older_keys_are_vetted_too(checkpoint):
    del checkpoint["hyper_parameters"]["backbone_args"]
    with pytest.raises(Refusal, match="may not bring in code"):
        SimCLR.load_from_checkpoint(
            saved(checkpoint | {"hparams": {"backbone_args": {"x": TOUCH}}})
        )


@pytest.mark.slow
def test_a_config_that_the_user_names_is_code_and_its_run_resumes_with_it(images, monkeypatch):
    Path("mine.py").write_text("from lightning.pytorch import Callback\nclass Mine(Callback): ...")
    run = fit(tiny(images, "--trainer.callbacks=mine.Mine", "--trainer.logger=false"))
    resume(run.checkpoint)
    monkeypatch.delitem(sys.modules, "mine")
    with pytest.raises(Refusal, match=r"mine\.Mine', which is not imported.*--config"):
        resume(run.checkpoint)
    runner_for([f"--ckpt_path={run.checkpoint}", f"--config={run.folder / 'config.yaml'}"])


@pytest.mark.parametrize("pretrained", [True, "gone.ckpt"])
def test_where_the_first_weights_came_from_is_not_read_again(checkpoint, pretrained):
    sources = {"checkpoint_path": "more", "cache_dir": "touched", "pretrained": True}
    sources["pretrained_cfg_overlay"] = {"url": "https://example.invalid/weights"}
    checkpoint["encoder"]["architecture"]["args"] |= sources
    checkpoint["hyper_parameters"]["backbone_args"] |= sources
    checkpoint["hyper_parameters"]["pretrained"] = pretrained
    expected = Encoder.load(RELEASED / "last.ckpt").model.state_dict().values()
    path = saved(checkpoint)
    for model in (Encoder.load(path).model, SimCLR.load_from_checkpoint(path).backbone):
        assert_same(model.state_dict().values(), expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "hf-hub:timm/resnet18.a1_in1k"}, "no installed stock model"),
        ({"name": "local-dir:."}, "no installed stock model"),
        ({"library": "own", "name": "strangers.Thing"}, "not imported.*--backbone"),
        ({"args": {"layers": [0, 1, 1, 10**6]}}, "far larger model than the weights"),
        ({"args": {"layers": [0, 1, 1, 10**10]}}, "past the limit"),
        ({"args": {"channels": [16, 16, 16, 10**5]}}, "far larger model than the weights"),
        ({"small_stem": False}, "do not fit this model: conv1"),
        ({"args": None}, "do not fit"),
    ],
    ids=str,
)
def test_the_stored_architecture_is_bounded_by_its_weights(checkpoint, change, cause):
    checkpoint["encoder"]["architecture"] |= change
    with pytest.raises(Refusal, match=cause):
        Encoder.load(saved(checkpoint))


def test_so_are_a_methods_heads(checkpoint):
    checkpoint["hyper_parameters"] |= {"hidden_dim": 30_000, "output_dim": 30_000}
    with pytest.raises(Refusal, match="far larger model than the weights"):
        SimCLR.load_from_checkpoint(saved(checkpoint))


def zeroed(checkpoint):
    content = Path(saved(checkpoint)).read_bytes()
    values = checkpoint["state_dict"]["projector.0.weight"].numpy().tobytes()
    Path("theirs.ckpt").write_bytes(content.replace(values, bytes(len(values))))
    return "fails its checksums"


def not_finite(checkpoint):
    checkpoint["state_dict"]["backbone.bn1.weight"][3] = torch.nan
    saved(checkpoint)
    return r"NaN or infinity in (backbone\.)?bn1\.weight"


def from_the_future(checkpoint):
    saved(checkpoint | {"layerwise_format": 99})
    return "format 99, from a newer release.*upgrade"


def inflated(checkpoint):
    checkpoint["state_dict"]["backbone.bn1.weight"] = torch.ones(1).expand(10**12)
    saved(checkpoint)
    return "larger than its stored values"


def incomplete(checkpoint):
    del checkpoint["encoder"]["architecture"]
    saved(checkpoint)
    return "is damaged"


@pytest.mark.parametrize("opening", OPENINGS)
@pytest.mark.parametrize("spoil", [zeroed, not_finite, from_the_future, inflated, incomplete])
@pytest.mark.slow
def test_a_spoilt_checkpoint_is_an_error_by_every_way_in(checkpoint, spoil, opening):
    with pytest.raises(Refusal, match=spoil(checkpoint)):
        opening("theirs.ckpt")


def test_other_files_are_errors(checkpoint):
    Path("cut.ckpt").write_bytes((RELEASED / "last.ckpt").read_bytes()[:50_000])
    with zipfile.ZipFile("packed.ckpt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", bytes(10**6))
    causes = {"cut.ckpt": "damaged", "packed.ckpt": "compressed", "gone": "no checkpoint gone"}
    for path, cause in (causes | {saved(checkpoint | {"x": Path()}): "could run code"}).items():
        for opening in (Encoder.load, SimCLR.load_from_checkpoint):
            with pytest.raises(Refusal, match=cause):
                opening(path)
    assert SimCLR.load_from_checkpoint("theirs.ckpt", weights_only=False).temperature == 0.3


def test_exports_carry_a_format_and_a_checksum():
    export(RELEASED / "last.ckpt", "encoder")
    config, weights = Path("encoder/config.json"), Path("encoder/model.safetensors")
    new, old = (json.loads(path.read_text()) for path in (config, RELEASED / config))
    assert new["format"] == 4 and new.items() > old.items()
    assert_same(
        *(Encoder.load(path).model.parameters() for path in ("encoder", RELEASED / "encoder"))
    )
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    for change, cause in [({}, "fails its checksum"), ({"format": 99}, "newer release")]:
        config.write_text(json.dumps(new | change))
        with pytest.raises(Refusal, match=cause):
            Encoder.load("encoder")
