"""Each builder on Apache Beam with two worker processes, against its local build.

    unshare -rn sh -c 'ip link set lo up && python -m benchmarks.checks.beam_parity DATA'

Beam's worker processes talk through ports on all interfaces, hence the network namespace. DATA has the directories
`bavariancrops-sample`, `slovenia-ndvi` and `tables`; the MTLCC tiles are those of the tests.
"""

import functools
import sys
import tempfile
from pathlib import Path
from unittest import mock

from apache_beam.options.pipeline_options import PipelineOptions

import tfds_builders


# The samples are small, so the jobs are made small enough that both workers receive jobs.
@mock.patch("tfds_builders.ijgi18._TILES_PER_JOB", 4)
@mock.patch("tfds_builders.bavarian_crops._PARCELS_PER_JOB", 2)
@mock.patch("tfds_builders.scenes.tiles.JOB_WINDOW", 48)
@mock.patch("mtlcc_keras.tables.table.BUCKET_ROWS", 1000)
def main(data_directory: Path) -> None:
    prepare_scenes = functools.partial(tfds_builders.prepare_scenes, data_directory / "slovenia-ndvi/images")
    builds = {
        "ijgi18": functools.partial(tfds_builders.prepare_ijgi18, Path(__file__).parents[2] / "tests/reference/ijgi18"),
        "bavarian-crops": functools.partial(
            tfds_builders.prepare_bavarian_crops, data_directory / "bavariancrops-sample"
        ),
        "table": functools.partial(tfds_builders.prepare_table, data_directory / "tables/bavaria.csv"),
        "scenes": functools.partial(prepare_scenes, data_directory / "slovenia-ndvi/labels.tif"),
        "scenes as parcels": functools.partial(
            prepare_scenes, data_directory / "slovenia-ndvi/labels.gpkg", kind="parcels", label_field="LULC_ID"
        ),
    }
    options = PipelineOptions(["--direct_running_mode=multi_processing", "--direct_num_workers=2"])
    for name, build in builds.items():
        with tempfile.TemporaryDirectory() as work_directory:
            local, beam = build(Path(work_directory, "local")), build(Path(work_directory, "beam"), beam=options)
        print(name, local.fingerprint[:16], beam.fingerprint[:16], sep="\t", flush=True)
        if local != beam:
            raise SystemExit(f"The two builds of {name} differ.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
