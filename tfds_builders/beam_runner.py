"""Running a plan's jobs as an Apache Beam pipeline."""

import copy
import threading
from pathlib import Path
from typing import Any

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.paths import as_path
from mtlcc_keras.core.progress import track_progress
from tfds_builders.jobs import JobResult
from tfds_builders.plan import Plan
from tfds_builders.staging import collect_job_result, count_finished_jobs, stage_plan
from tfds_builders.worker import run_staged_job

try:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions, StandardOptions
    from apache_beam.runners.direct.direct_runner import SwitchingDirectRunner
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner
except ModuleNotFoundError as error:
    raise InputError(
        f'Apache Beam is not installed ({error}). Run `pip install ".[beam]"` in the checkout, or omit `beam`.'
    ) from error

_POLL_SECONDS = 5


def set_runner(options: PipelineOptions | None, runner: Any) -> PipelineOptions:
    """Return a copy of `options` with `runner` (a name, an object or None), which TFDS passes separately."""
    options = PipelineOptions([]) if options is None else copy.deepcopy(options)
    if runner is not None:
        options.view_as(StandardOptions).runner = runner
    return options


def run_on_beam(plan: Plan, output_directory: Path, options: PipelineOptions) -> list[JobResult]:
    """Run all jobs. The staging directory is in the `temp_location` of `options`, or else in `output_directory`."""
    pipeline = make_pipeline(options)
    job_indices = range(len(plan.jobs))
    temp_location = as_path(options.view_as(GoogleCloudOptions).temp_location or output_directory)
    with (
        stage_plan(plan, temp_location) as staging_directory,
        track_progress("Preparing on Beam", len(job_indices)) as advance,
    ):
        stop_event = threading.Event()

        def report_progress(reported_count: int = 0) -> None:
            while not stop_event.wait(_POLL_SECONDS):
                advance(increment := count_finished_jobs(staging_directory) - reported_count)
                reported_count += increment

        (progress_thread := threading.Thread(target=report_progress)).start()
        try:
            with pipeline:
                _ = (
                    pipeline
                    | "Jobs" >> beam.Create(job_indices)
                    | "WriteShards" >> beam.Map(run_staged_job, str(staging_directory))
                )
        finally:
            stop_event.set()
            progress_thread.join()
        return [collect_job_result(staging_directory, job_index, output_directory) for job_index in job_indices]


def make_pipeline(options: PipelineOptions) -> beam.Pipeline:
    runner = options.view_as(StandardOptions).runner or "DirectRunner"
    try:
        runner = beam.runners.create_runner(runner) if isinstance(runner, str) else runner
        # Beam's default would download its Prism runner.
        return beam.Pipeline(FnApiRunner() if isinstance(runner, SwitchingDirectRunner) else runner, options)
    except (ValueError, ImportError) as error:
        raise InputError(f"The Beam pipeline options are invalid: {error}\nCorrect --beam-option.") from error
