import logging
from logging.handlers import BufferingHandler, MemoryHandler

from starlette.applications import Starlette

from cluster.gateway.openai_api.server import serving_http


async def test_it_leaves_serves_log_handlers_working():
    file = BufferingHandler(capacity=10)
    handler = MemoryHandler(capacity=1, target=file)
    async with serving_http(("127.0.0.1", 0), Starlette(), None, False, 0):
        handler.handle(logging.makeLogRecord({"msg": "heard", "levelno": logging.WARNING}))
    assert ([record.msg for record in file.buffer], handler.buffer) == (["heard"], [])
