"""Cohort synthesis on Dask workers. They use a shared file system, so no scan passes through the scheduler."""

import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path

from recontrast.datasets.runner import SubjectResult, run_subject
from recontrast.datasets.subject import Subject
from recontrast.errors import RecontrastError, summarize_error
from recontrast.inference.job import SynthesisJob
from recontrast.models.model import Model
from recontrast.utils import optional

_CONNECT_TIMEOUT_SECONDS = 15
_model_lock = threading.Lock()


def run_on_cluster(
    address: str, job: SynthesisJob, model: Model, subjects: Sequence[Subject]
) -> Iterator[SubjectResult]:
    """Submit `job` for each subject to the scheduler at `address`, and yield the results in completion order.

    The scheduler reassigns the subjects of a worker that terminates.
    """
    optional.require_extra("cluster", "--scheduler")
    import distributed

    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise RecontrastError(f"cannot connect to a Dask scheduler at {address} ({summarize_error(error)})") from error
    model_path = None if model.bundled else model.path.absolute()
    with client:
        futures = {
            client.submit(_run_on_worker, job, subject, model_path, model.id, pure=False): subject
            for subject in subjects
        }
        for future in distributed.as_completed(futures, loop=client.loop):
            subject = futures[future]
            try:
                yield future.result()
            except distributed.KilledWorker:
                message = "every worker that processed this subject terminated; increase the workers' memory limit"
                job.record_failure(subject, message)
                yield SubjectResult(subject.id, "failed", error=message)
            except Exception as error:  # recontrast is not installed on the worker, or the scheduler disconnected
                yield SubjectResult(subject.id, "failed", error=f"cluster error: {summarize_error(error)}")


def _run_on_worker(job: SynthesisJob, subject: Subject, model_path: Path | None, model_id: str) -> SubjectResult:
    if not (job.output_directory / "dataset_description.json").exists():
        raise RecontrastError(f"the worker cannot access {job.output_directory}; use a shared file system")
    with _model_lock:
        model = _load_model(model_path, model_id)
    return run_subject(partial(job.run, model=model), subject)


@lru_cache(maxsize=1)
def _load_model(path: Path | None, expected_id: str) -> Model:
    model = Model(path)
    if model.id != expected_id:
        raise RecontrastError(
            f"the worker has model {model.id}, expected {expected_id}; install the same recontrast version on all nodes"
        )
    return model
