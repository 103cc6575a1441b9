"""Puts the application on the connected Ray cluster, and waits until it serves."""

import re
import time

from ray import serve
from ray.serve.schema import ApplicationStatus

from cluster.app import APP_NAME, build
from cluster.config import FleetConfig
from deployments.settings import Storage
from lorafleet.errors import ConfigurationError, LorafleetError

# How one of our errors ends the traceback in a deployment's status.
OUR_ERROR = re.compile(r"^lorafleet\.errors\.ConfigurationError: (.*)", re.MULTILINE | re.DOTALL)


def deploy(config: FleetConfig, storage: Storage, host: str, admin_key_hash: str) -> None:
    app = build(config, storage, host, admin_key_hash)
    target = serve.RunTarget(app, name=APP_NAME, route_prefix=None)
    serve.run_many([target], wait_for_applications_running=False)
    while (status := serve.status().applications[APP_NAME]).status != ApplicationStatus.RUNNING:
        messages = [deployment.message for deployment in status.deployments.values()]
        for message in messages:
            # Serve would try again, but a wrong configuration stays wrong.
            if cause := OUR_ERROR.search(message):
                raise ConfigurationError(cause[1].strip())
        if status.status == ApplicationStatus.DEPLOY_FAILED:
            raise LorafleetError("\n".join(["The fleet did not start.", status.message, *messages]))
        time.sleep(0.2)
