"""Puts the application on the connected Ray cluster, and waits until it serves."""

import logging
import re
import time
from collections.abc import Callable

from ray import serve
from ray.serve.schema import ApplicationStatus

from lorafleet.errors import ConfigurationError, LorafleetError
from lorafleet_cluster.app import APP_NAME, build
from lorafleet_cluster.plan import Plan
from lorafleet_cluster.ray_internals import CONTROLLER_OPTIONS, deployed

# How one of our errors ends the traceback in a deployment's status.
OUR_ERROR = re.compile(r".*^lorafleet\.errors\.ConfigurationError: (.*)", re.MULTILINE | re.DOTALL)
STILL_DEPLOYED = " The fleet or one of its pools may be down until you mend this and deploy again."


def deploy(plan: Plan, say: Callable[[str], None], is_local: bool = False) -> None:
    logging.disable(logging.INFO)  # Serve resets its own logger's level at each call
    serve.start(
        proxy_location="Disabled",
        logging_config={"log_level": "ERROR"},
        controller_options=CONTROLLER_OPTIONS,
    )
    before = serve.status().applications.get(APP_NAME)
    old_messages = {each.message for each in before.deployments.values()} if before else set()
    app = build(plan, deployed(APP_NAME), is_local)
    target = serve.RunTarget(app, APP_NAME, route_prefix=None)
    serve.run_many([target], wait_for_applications_running=False)

    said: set[str] = set()
    while (status := serve.status().applications[APP_NAME]).status != ApplicationStatus.RUNNING:
        messages = [deployment.message for deployment in status.deployments.values()]
        for message in set(messages) - old_messages:
            # Serve would try again, but a wrong configuration stays wrong.
            if cause := OUR_ERROR.match(message):
                raise ConfigurationError(cause[1].strip() + STILL_DEPLOYED * (not is_local))
            waiting = message.partition("Total resources available")[0]
            # On one machine it means only a slow start, as devices and labels were checked.
            if "to be scheduled" in waiting and waiting not in said and not is_local:
                said.add(waiting)
                say(message)
        if status.status == ApplicationStatus.DEPLOY_FAILED:
            raise LorafleetError("\n".join(["The fleet did not start.", status.message, *messages]))
        time.sleep(0.2)
