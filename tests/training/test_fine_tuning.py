import dataclasses

import numpy as np
import pytest

from mtlcc_keras import InputError, load_run, train
from mtlcc_keras.core.classes import CropClass
from mtlcc_keras.models.registry import MODELS
from mtlcc_keras.training.fine_tuning import transfer_weights
from mtlcc_keras.training.plan import plan_run
from tests.helpers.small_runs import CLASSES, make_example_batch, write_small_dataset, write_untrained_run

WHEAT, MAIZE, MEADOW = CLASSES
NEW_CLASSES = (MEADOW, CropClass(id=9, name="beet"), CropClass(id=10, name="flax"), WHEAT)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return {
        kind: write_small_dataset(tmp_path_factory.mktemp(kind), kind, classes=NEW_CLASSES, year=2024)
        for kind in ("tiles", "parcels")
    }


@pytest.mark.parametrize(
    "name", ["convlstm/paper", "tile-attention/default", "transformer/default", "transformer/paper", "duplo/default"]
)
def test_retained_classes_keep_their_logits_when_classes_change(datasets, tmp_path, name):
    model, recipe = name.split("/")
    settings = {"convlstm": {"head_filters": 0}, "transformer": {"members": 2}}.get(model)
    old = write_untrained_run(tmp_path, kind=MODELS[model].kind, model=model, recipe=recipe, settings=settings)
    rng = np.random.default_rng(0)
    old.model.set_weights([weight + rng.uniform(0, 0.1, weight.shape) for weight in old.model.get_weights()])
    with pytest.warns(UserWarning, match="will not know maize"):
        info = plan_run(datasets[old.info.kind], init=old).info
    new = info.recipe.build(info.spec)
    transfer_weights(old, info, new, None)
    batch = {name: value for name, value in make_example_batch(info.kind).items() if name != "label"}
    before, after = (np.array(model(batch)["logits"]) for model in (old.model, new))
    np.testing.assert_allclose(after[..., [0, 3]], before[..., [2, 0]], atol=1e-5)
    assert after.shape[-1] == 4


def test_imported_run_is_fine_tuned(mtlcc, reference_dir, tmp_path):
    checkpoint = min(path for path in (reference_dir / "checkpoints").iterdir() if path.is_dir())
    mtlcc("import", checkpoint, "--classes", next(reference_dir.rglob("classes.txt")), "--out", tmp_path / "old")
    old = load_run(tmp_path / "old")

    def expand_to_thirteen_bands(split, tile):
        return dataclasses.replace(tile, reflectance=(np.resize(tile.reflectance[0].T, (13, 6, 6, len(tile.dates))).T,))

    classes = (old.info.classes[2], CropClass(id=900, name="hemp"), old.info.classes[0])
    fields = {"classes": classes, "bands": old.info.bands, "level": "L2A", "change": expand_to_thirteen_bands}
    dataset = write_small_dataset(tmp_path / "data", **fields)
    summary = mtlcc("train", dataset, "--init", old.folder, "--epochs", 8, "--out", tmp_path / "new")
    new = load_run(tmp_path / "new")
    assert "Fine-tuned from" in summary
    assert (new.info.classes, new.info.level, new.info.init) == (classes, "L2A", old.fingerprint)
    assert new.history.loss.iloc[-1] < new.history.loss.iloc[0]
    before, after = (np.ravel(run.model.get_layer("encoder1").weights[0]) for run in (old, new))
    assert 0.8 < np.corrcoef(before, after)[0, 1] < 1


@pytest.mark.parametrize(
    ("old", "options", "message"),
    [
        ({}, {"settings": {"width": 64}}, "need width=8"),
        ({}, {"model": "lstm"}, "leave `model` out"),
        ({"model": "random-forest"}, {}, "cannot be fine-tuned"),
        ({"kind": "tiles"}, {}, "takes tiles"),
        ({"bands": ("B02", "B12")}, {}, "lacks the band"),
        ({"classes": (CropClass(id=9, name="rye"),)}, {}, "9 is 'rye'"),
    ],
)
def test_settings_incompatible_with_init_are_refused(datasets, tmp_path, old, options, message):
    run = write_untrained_run(tmp_path / "old", **{"kind": "parcels"} | old)
    with pytest.raises(InputError, match=message):
        train(datasets["parcels"], tmp_path / "new", init=run, **options)


def test_init_equal_to_out_is_refused(datasets, tmp_path):
    with pytest.raises(InputError, match="`init` and `out`"):
        train(datasets["parcels"], tmp_path, init=write_untrained_run(tmp_path, kind="parcels"), overwrite=True)


def test_run_inherits_the_training_provenance_of_init(datasets, tmp_path):
    old = write_untrained_run(tmp_path, kind="parcels", classes=NEW_CLASSES, datasets=("abc",), held_out=("2021",))
    info = plan_run(datasets["parcels"], init=old).info
    assert [info.was_trained_on("abc", season) for season in ("2020", "2021")] == [True, False]


def test_training_season_of_init_cannot_be_held_out(datasets, tmp_path):
    both = [datasets["parcels"], write_small_dataset(tmp_path / "data", "parcels", classes=NEW_CLASSES)]
    old = write_untrained_run(
        tmp_path / "old", kind="parcels", classes=NEW_CLASSES, datasets=plan_run(both[0]).info.datasets
    )
    assert plan_run(both, init=old, hold_out="2020").info.held_out == ("2020",)
    with pytest.raises(InputError, match="2024 cannot be held out"):
        plan_run(both, init=old, hold_out="2024")


def test_class_names_are_inherited(tmp_path):
    bare = tuple(CropClass(id=crop.id, name=str(crop.id)) for crop in CLASSES)
    dataset = write_small_dataset(tmp_path / "data", "parcels", classes=bare, cloud_mask=True)
    with pytest.warns(UserWarning, match=r"cloud.mask"):
        info = plan_run(dataset, init=write_untrained_run(tmp_path / "old", kind="parcels")).info
    assert info.classes == CLASSES
