"""Jobs on a Dask cluster whose workers may have no access to this disk."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import joblib
from distributed import Client, KilledWorker
from joblib._dask import DaskDistributedBackend

from guardrail.errors import GuardrailError, InputError
from guardrail.experiments.definition import users_function
from guardrail.experiments.pairing import run_job
from guardrail.experiments.sites import sandbox_for
from guardrail.experiments.store import TrialResult
from guardrail.experiments.trials import Job
from guardrail.util.log import each_warning_once

_WARNED: set[str] = set()  # on this worker


class _DaskBackend(DaskDistributedBackend):  # type: ignore[misc]
    def effective_n_jobs(self, n_jobs: int) -> int:
        """Given a cluster with one thread, joblib would run the jobs here instead."""
        return max(2, int(super().effective_n_jobs(n_jobs)))

    def submit(self, work: Any, callback: Any = None) -> Any:
        """joblib would wait for ever on a job that the scheduler has given up."""
        future = super().submit(work, callback)
        future.add_done_callback(lambda done: done.exception() and callback(done.exception()))
        return future


def run_jobs(
    jobs: Iterable[Job], address: str, isolated: bool, modules: Iterable[Path]
) -> Iterator[list[TrialResult]]:
    """Run `jobs` on the scheduler at `address`, after uploading the user's `modules`."""
    try:
        client: Any = Client(address, set_as_default=False, timeout=10)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address}: {error}") from None
    with client:
        for module in modules:
            client.upload_file(str(module))
        backend = _DaskBackend(client=client, wait_for_workers_timeout=60)
        parallel = joblib.Parallel(-1, backend, return_as="generator_unordered", batch_size=1)
        # Pass bytes: joblib would scatter an object to one worker, and lose it if that worker died.
        calls = (joblib.delayed(_on_worker)(cloudpickle.dumps(job), isolated) for job in jobs)
        try:
            for results in parallel(calls):
                if isinstance(results, str):
                    raise GuardrailError(f"on a worker: {results}")
                yield results
        except KilledWorker:
            raise GuardrailError("a trial killed each worker that ran it; see the workers' logs") from None


def _on_worker(pickled: bytes, isolated: bool) -> list[TrialResult] | str:
    try:
        job: Job = cloudpickle.loads(pickled)
        sandbox = sandbox_for(job.experiment, isolated)
        sandbox.require()
        for function in job.experiment.functions.values():
            users_function(function)  # its module may register names
        with each_warning_once(_WARNED):
            return list(run_job(job, sandbox))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
