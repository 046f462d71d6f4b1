"""Building and reading datasets through the public TFDS API."""

import tensorflow_datasets as tfds


def read_stored_examples(dataset_directory):
    """Return all examples by `(season, id)`, each with an additional `split` key."""
    builder = tfds.builder_from_directory(dataset_directory)
    return {
        (example["season"].decode(), example["id"].decode()): example | {"split": split}
        for split in builder.info.splits
        for example in builder.as_dataset(split=split).as_numpy_iterator()
    }


def build_with_tfds(builder_class, manual_dir, data_dir, **builder_kwargs):
    """Build the dataset as `tfds build` does, and return the example count of each split."""
    builder = builder_class(data_dir=data_dir, **builder_kwargs)
    config = tfds.download.DownloadConfig(manual_dir=manual_dir, try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    return {split: sum(1 for _ in examples) for split, examples in builder.as_dataset().items()}
