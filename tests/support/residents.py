"""An object for a supervised child to hold."""

import asyncio
import os

import psutil

from tensorgate.isolation.resident import Resident


class Parent:
    async def double(self, value):
        return 2 * value


class Echo(Resident):
    def __init__(self, greeting, link):
        self.greeting = greeting
        self.link = link
        self.waiting = asyncio.Event()
        self.cancelled = asyncio.Event()

    def report(self):
        return self.greeting

    async def echo(self, value):
        return value

    async def fail(self, error):
        raise error

    async def unpicklable(self):
        return lambda: None

    async def ask_parent(self, value):
        return await self.link.call(Parent.double, value)

    async def relay(self, items):
        async for item in items:
            yield item

    async def forever(self):
        self.waiting.set()
        try:
            await asyncio.Future()
        finally:
            self.cancelled.set()

    async def until(self, event):
        await getattr(self, event).wait()

    async def has_terminal(self):
        return psutil.Process().terminal() is not None

    async def pid(self):
        return os.getpid()
