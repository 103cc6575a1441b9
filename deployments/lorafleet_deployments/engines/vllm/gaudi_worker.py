"""The worker class that vLLM is told to use on a Gaudi."""

from vllm_gaudi.v1.worker.hpu_worker import HPUWorker

from lorafleet_deployments.engines.vllm.gaudi_additions import GaudiAdditions


class GaudiWorker(GaudiAdditions, HPUWorker):  # type: ignore[misc]
    pass
