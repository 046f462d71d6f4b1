import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow_datasets as tfds

from mtlcc_keras.core.errors import InputError
from tests.helpers.stored_datasets import build_with_tfds, read_stored_examples
from tfds_builders.bavarian_crops import BavarianCrops, prepare_bavarian_crops

HEADER = ",B1,B10,B11,B12,B2,B3,B4,B5,B6,B7,B8,B8A,B9,QA10,QA20,QA60,doa,label,id\n"
VALUES = np.array([1, 10, 11, 12, 2, 3, 4, 5, 6, 7, 8, 8.5, 9])
SPLIT_LISTS = {
    "blocks": {"train": [0, 1, 2, 9], "valid": [3], "test": [4, 5]},
    "random": {"train": [0, 1, 3, 4], "test": [2, 5]},
}


@pytest.fixture
def source(tmp_path):
    """The Zenodo layout. Parcel 5 of each region has an unmapped code, and parcel 9 has no file."""
    root = tmp_path / "zenodo/BavarianCrops"
    for region, first_id in {"holl": 100, "nowa": 200}.items():
        (root / "csv" / region).mkdir(parents=True)
        for parcel_index, code in enumerate([451, 115, 452, 115, 451, 999]):
            rows = [("03-01", VALUES * 100), ("01-02", VALUES), ("01-09", [""] * 12 + [5]), ("03-01", VALUES * 300)]
            lines = [
                f"s,{','.join(map(str, row))},0,0,0.5,2018-{day},{code},{first_id + parcel_index}\n"
                for day, row in rows
            ]
            (root / "csv" / region / f"{first_id + parcel_index}.csv").write_text(HEADER + "".join(lines))
        for scheme, split_lists in SPLIT_LISTS.items():
            (root / "ids" / scheme).mkdir(parents=True, exist_ok=True)
            for name, parcel_indices in split_lists.items():
                (root / "ids" / scheme / f"{region}_{name}.txt").write_text(
                    "".join(f"{first_id + n}\n" for n in parcel_indices)
                )
    header = ",id,nutzcode,classname,klassenname\n"
    (root / "classmapping23.csv").write_text(header + "0,0,451,meadow,W\n1,2,452,pasture,W\n2,1,115,wheat,W\n")
    (root / "classmapping12.csv").write_text(header + "0,0,451,grass,W\n1,0,452,grass,W\n2,1,115,wheat,W\n")
    return root


def test_parcels_are_sorted_merged_and_counted(source, tmp_path):
    metadata = prepare_bavarian_crops(source, tmp_path / "out")
    parcels = read_stored_examples(tmp_path / "out")
    assert [parcels["2018", f"20{n}"]["split"] for n in range(5)] == [*["train"] * 3, "validation", "test"]
    assert [metadata.classes[parcels["2018", f"10{n}"]["label"]].id for n in range(3)] == [0, 1, 2]
    assert parcels["2018", "100"]["dates"].tolist() == [20180102, 20180301]
    np.testing.assert_array_equal(parcels["2018", "100"]["reflectance"], np.sort(VALUES) * [[1], [200]])
    assert metadata.notes == {
        "listed parcels have no file": 2,
        "parcels whose code the class mapping lacks were dropped": 2,
        "rows with an empty band were dropped": 10,
        "rows were averaged with another row of the same id and day": 10,
    }


def test_cli_options_apply_to_a_zip_file(mtlcc, source, tmp_path):
    zip_path = shutil.make_archive(tmp_path / "BavarianCrops", "zip", source.parent)
    options = ("--region", "HOLL", "--scheme", "random", "--class-count", 12)
    summary = mtlcc("prepare", "bavarian-crops", zip_path, *options, "--out", tmp_path / "out")
    assert "train 3, validation 1, test 1" in summary
    assert "grass" in summary and "pasture" not in summary


def test_errors_name_the_invalid_input(source, tmp_path):
    with pytest.raises(InputError, match="Choose from: holl, nowa"):
        prepare_bavarian_crops(source, tmp_path / "out", regions=["krum"])
    (tmp_path / "own.csv").write_text("id,code\n0,451\n")
    with pytest.raises(InputError, match=r"(?s)nutzcode.*Found: id, code"):
        prepare_bavarian_crops(source, tmp_path / "out", classmapping=tmp_path / "own.csv")
    (source / "csv/nowa/203.csv").write_text(HEADER + "s,1,2")
    with pytest.raises(InputError, match=r"203\.csv cannot be read"):
        prepare_bavarian_crops(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("config", "expected_class_count"),
    [(None, 3), ("random_12classes", 2)],
)
def test_tfds_config_selects_scheme_and_classes(source, tmp_path, config, expected_class_count):
    split_sizes = build_with_tfds(BavarianCrops, source.parent, tmp_path / "tfds", config=config)
    assert split_sizes == {"train": 6, "validation": 2, "test": 2}
    builder = BavarianCrops(data_dir=tmp_path / "tfds", config=config)
    assert builder.info.features["label"].num_classes == expected_class_count
    assert read_stored_examples(builder.data_dir)["2018", "102"]["split"] == ("test" if config else "train")
    inputs, label = next(iter(tfds.builder_from_directory(builder.data_dir).as_dataset("train", as_supervised=True)))
    assert (inputs["dates"].shape, inputs["reflectance"].shape, label.shape) == ((2,), (2, 13), ())
    assert "Self-attention" in builder.info.citation


def test_real_files_in_the_older_layout_are_read(real_data, tmp_path):
    metadata = prepare_bavarian_crops(real_data / "bavariancrops-sample", tmp_path / "out")
    parcel = read_stored_examples(tmp_path / "out")["2018", "71456800"]
    rows = pd.read_csv(real_data / "bavariancrops-sample/csv/regionA/71456800.csv").dropna()
    assert (parcel["split"], metadata.classes[parcel["label"]].name) == ("test", "machined meadow")
    np.testing.assert_allclose(parcel["reflectance"][:, 8], rows.groupby("doa")["B8A"].mean(), rtol=1e-6)
