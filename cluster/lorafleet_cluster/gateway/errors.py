"""Turns any failure into an error that a caller may see: its cause, and none of our insides."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import RayServeException

from lorafleet.errors import LorafleetError, UnavailableError
from lorafleet_deployments.runtime.logs import current_request_id, redacted_traceback
from lorafleet_store.database import translate_redis_errors

logger = logging.getLogger(__name__)


@contextmanager
def sanitize_errors() -> Iterator[None]:
    """Lets only a LorafleetError out. Anything unexpected is logged under the request's id."""
    try:
        with translate_redis_errors():
            try:
                yield
            except RayTaskError as error:
                raise error.cause from None  # the wrapper's message is a traceback
    except LorafleetError:
        raise
    except (RayActorError, RayServeException, grpc.RpcError) as error:
        logger.warning("A call to a replica failed: %r", error)
        raise UnavailableError("A replica was lost during the request. Try again.") from error
    except Exception as error:
        mark = current_request_id() or uuid.uuid4().hex[:8]
        logger.error("Internal error %s\n%s", mark, redacted_traceback(error))
        raise LorafleetError(f"Internal error. The fleet's log has it under {mark}.") from error
