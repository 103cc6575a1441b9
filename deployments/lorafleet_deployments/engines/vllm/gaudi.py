"""The worker class that vLLM is told to use on a Gaudi. Importing it needs vllm-gaudi."""

from vllm_gaudi.v1.worker.hpu_worker import HPUWorker

from lorafleet_deployments.engines.vllm.worker import GaudiWorkerMixin


class GaudiWorker(GaudiWorkerMixin, HPUWorker):  # type: ignore[misc]
    """vllm-gaudi's worker, with what it lacks."""
