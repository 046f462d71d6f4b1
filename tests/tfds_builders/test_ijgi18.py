import gzip
import shutil

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from mtlcc_keras.core.classes import UNLABELED
from mtlcc_keras.core.errors import InputError
from tests.helpers.stored_datasets import build_with_tfds, read_stored_examples
from tfds_builders.ijgi18 import Ijgi18, prepare_ijgi18
from tfds_builders.ijgi18_record import parse_record

FEATURE_NAMES_BY_GROUP = {
    "x10": "x10/data",
    "x20": "x20/data",
    "x60": "x60/data",
    "labels": "labels/data",
    "dates": "dates/doy",
}


@pytest.fixture
def source(reference_dir, tmp_path):
    return shutil.copytree(reference_dir / "ijgi18", tmp_path / "source", copy_function=shutil.copyfile)


def read_tile(path):
    record = next(tf.data.TFRecordDataset(str(path), "GZIP").as_numpy_iterator())
    features = tf.train.Example.FromString(record).features.feature
    return {
        name: np.frombuffer(features[name].bytes_list.value[0], np.int64)
        .reshape(features[f"{name.split('/')[0]}/shape"].int64_list.value)
        .copy()
        for name in (*FEATURE_NAMES_BY_GROUP.values(), "dates/year")
    }


def write_tile(path, arrays):
    example = tf.train.Example()
    for name, values in arrays.items():
        example.features.feature[name].bytes_list.value.append(values.tobytes())
    for group, name in FEATURE_NAMES_BY_GROUP.items():
        example.features.feature[f"{group}/shape"].int64_list.value.extend(arrays[name].shape)
    with tf.io.TFRecordWriter(str(path), "GZIP") as writer:
        writer.write(example.SerializeToString())


def get_split_sizes(metadata):
    return {split: summary.size for split, summary in metadata.splits.items()}


def test_tiles_keep_values_dates_labels_and_georeference(source, tmp_path):
    metadata = prepare_ijgi18(source, tmp_path / "out")
    assert get_split_sizes(metadata) == {"train": 10, "validation": 2, "test": 8}
    assert metadata.bands[:5] == ("B04", "B03", "B02", "B08", "B05")
    assert [str(season.start) for season in metadata.seasons] == ["2016-01-01", "2017-01-01"]
    tile, original = read_stored_examples(tmp_path / "out")["2016", "117"], read_tile(source / "data16/117.tfrecord.gz")
    for feature_name, name in {"reflectance": "x10", "reflectance_2x": "x20", "reflectance_6x": "x60"}.items():
        np.testing.assert_array_equal(tile[feature_name], original[f"{name}/data"][:6])
    days = np.datetime64("2015-12-31") + original["dates/doy"][:6].astype("m8[D]")
    assert tile["dates"].tolist() == [int(str(day).replace("-", "")) for day in days]
    ids = np.array([crop.id for crop in metadata.classes] + [0])
    np.testing.assert_array_equal(ids[tile["label"]], original["labels/data"][0])
    assert (tile["crs"], tile["transform"].tolist()) == (b"EPSG:32632", [690480, 10, 0, 5360000, 0, -10])


def test_invalid_values_are_masked_and_counted(source, tmp_path):
    arrays = read_tile(source / "data16/101.tfrecord.gz")
    arrays["dates/doy"][-1] = 0
    arrays["labels/data"][:] = 26
    arrays["labels/data"][0, -1, -1] = 6
    arrays["x10/data"][0, 10, 10] = [-5, 70000, 65535, 1]
    for name, corner_size in {"x10": 6, "x20": 3, "x60": 1}.items():
        arrays[f"{name}/data"][:, :corner_size, :corner_size] = 0
    write_tile(source / "data16/101.tfrecord.gz", arrays)
    write_tile(source / "data16/102.tfrecord.gz", arrays | {"labels/data": arrays["labels/data"] * 0})
    write_tile(source / "data16/117.tfrecord.gz", arrays | {"dates/doy": np.full(8, -1)})
    (source / "data17/240.tfrecord.gz").unlink()
    (source / "geotransforms.csv").unlink()

    notes = prepare_ijgi18(source, tmp_path / "out").notes
    tiles = read_stored_examples(tmp_path / "out")
    tile = tiles["2016", "101"]
    assert len(tile["dates"]) == 7
    assert tile["reflectance"][0, 10, 10].tolist() == [0, 0, 65535, 1]
    assert (tile["label"] == UNLABELED).sum() == 36 + 1
    assert tile["crs"] == b""
    assert (tiles["2016", "102"]["label"] == UNLABELED).all()
    assert notes["pixels that were never observed are unlabeled"] == 36
    assert notes["tiles without a date were dropped"] == notes["listed tiles have no file in 2017"] == 1


def test_zip_file_and_directory_give_the_same_dataset(source, tmp_path):
    for copy_directory in ("full/240", "demo/240"):
        shutil.copytree(source, tmp_path / "all/data_IJGI18/datasets" / copy_directory)
    shutil.rmtree(tmp_path / "all/data_IJGI18/datasets/demo/240/data17")
    zip_path = shutil.make_archive(tmp_path / "data_IJGI18", "zip", tmp_path / "all")
    assert prepare_ijgi18(zip_path, tmp_path / "a").fingerprint == prepare_ijgi18(source, tmp_path / "b").fingerprint
    with pytest.raises(InputError, match=r"full/240 \(24 px\)"):
        prepare_ijgi18(zip_path, tmp_path / "c", tile_size=48)


def test_fold_selects_the_split_lists(mtlcc, source, tmp_path):
    assert "train 4, validation 2, test 8" in mtlcc("prepare", "ijgi18", source, "--fold", 1, "--out", tmp_path / "a")
    assert "--overwrite" in mtlcc("prepare", "ijgi18", source, "--out", tmp_path / "a", fails=True)
    assert "train_fold1.tileids" in mtlcc("prepare", "ijgi18", source, "--fold", 7, "--out", tmp_path / "b", fails=True)


def test_tile_in_two_lists_is_held_out_and_validation_is_sampled_from_train(source, tmp_path):
    (source / "tileids/test_fold0.tileids").unlink()
    (source / "tileids/eval.tileids").write_text("101\r\n\r\n")
    assert get_split_sizes(prepare_ijgi18(source, tmp_path / "out")) == {"train": 6, "validation": 2, "test": 2}


def test_multi_member_gzip_file_is_read_completely(source):
    compressed = (source / "data17/385.tfrecord.gz").read_bytes()
    content = gzip.decompress(compressed)
    multi_member_record = parse_record(gzip.compress(content[:999]) + gzip.compress(content[999:]), "joined")
    np.testing.assert_array_equal(multi_member_record.reflectance[0], parse_record(compressed, "plain").reflectance[0])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data17/385.tfrecord.gz", gzip.compress(bytes(100))[:-5], "385.tfrecord.gz is not a valid"),
        ("data17/385.tfrecord.gz", gzip.compress(bytes(16)), "no feature"),
        ("data17/385.tfrecord.gz", gzip.compress(bytes(16)) * 2, "exactly one record"),
        ("dataset.ini", b"[2016]\npix10 = 24\n", "datadir"),
        ("geotransforms.csv", b"101,4\n", "line 1"),
    ],
    ids=["truncated", "missing_feature", "two_records", "ini", "geotransforms"],
)
def test_errors_name_the_corrupt_file(source, tmp_path, name, content, message):
    (source / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        prepare_ijgi18(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_tfds_config_selects_fold_and_tile_size(source, tmp_path):
    data_dir = tmp_path / "tfds"
    assert build_with_tfds(Ijgi18, source, data_dir) == {"train": 10, "validation": 2, "test": 8}
    assert build_with_tfds(Ijgi18, source, data_dir, config="24px_fold1") == {"train": 4, "validation": 2, "test": 8}
    with pytest.raises(InputError, match="one dataset of 48 px"):
        build_with_tfds(Ijgi18, source, data_dir, config="48px_fold0")


def test_dataset_info_has_publication_and_supervised_keys(source, tmp_path):
    config = tfds.download.DownloadConfig(manual_dir=source, try_download_gcs=False)
    built = Ijgi18(data_dir=tmp_path / "tfds")
    built.download_and_prepare(download_config=config)
    reopened = [Ijgi18(data_dir=tmp_path / "tfds"), tfds.builder_from_directory(built.data_dir)]
    for builder in (built, *reopened):
        assert builder.info.full_name == "ijgi18/24px_fold0/1.0.0"
        assert builder.info.data_dir == built.data_dir
        assert builder.info.release_notes == {"1.0.0": "Initial release."}
    prepare_ijgi18(source, tmp_path / "out")
    for builder in (built, *reopened, tfds.builder_from_directory(tmp_path / "out")):
        assert builder.info.homepage == "https://zenodo.org/record/5712933"
        assert "Sequential Recurrent Encoders" in builder.info.citation
        inputs, label = next(iter(builder.as_dataset("train", as_supervised=True)))
        assert set(inputs) == {"dates", "reflectance", "reflectance_2x", "reflectance_6x"}
        assert label.shape == (24, 24)
