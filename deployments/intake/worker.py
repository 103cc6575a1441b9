"""The process behind `job.convert`: a job on standard input, a reply on standard output."""

import resource
import signal
import sys

from adapter_store.base_weights import BaseWeights
from adapter_store.formats.reader import Target, read_adapter
from deployments.intake.job import Job, Reply, Result
from lorafleet.errors import AdapterRefusedError, UnavailableError


def run(job: Job) -> Result:
    uri = None
    if job.uri is not None:
        from deployments.intake import hub  # its client is slow to import, and uploads skip it

        uri = hub.download(job.uri, job.folder)
    target = Target(job.tenant, job.base, job.base_tokenizer, BaseWeights(job.base, None))
    reading = read_adapter(job.folder, target, job.output)
    return Result(
        rank=reading.adapter.rank,
        features=reading.adapter.features(job.base),
        warnings=reading.warnings,
        files=reading.files,
        uri=uri,
    )


def main(time_limit_s: int, memory_limit_bytes: int) -> None:
    # The kernel enforces both caps, so they hold in native code and after the parent's death.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(time_limit_s)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (memory_limit_bytes, memory_limit_bytes))
    try:
        reply = Reply(result=run(Job.model_validate_json(sys.stdin.buffer.read())))
    except (AdapterRefusedError, UnavailableError) as error:
        reply = Reply(error=str(error), retryable=isinstance(error, UnavailableError))
    except MemoryError:
        reply = Reply(
            error=f"Reading the adapter takes over {memory_limit_bytes // 2**20} MiB of memory, "
            "which is the limit. Push one of a lower rank."
        )
    sys.stdout.buffer.write(reply.model_dump_json().encode())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
