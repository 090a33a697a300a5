"""The smallest possible resource, for testing what all kinds share."""

from shmrt.memory.names import Naming
from shmrt.memory.resource import Resource


class Blob(Resource):
    kind = "Blob"

    def __init__(self, size=64, *, fill=None, memfd=False, **naming):
        def build():
            if fill is not None:
                self.part = self._segment.create_part(0, 4096)
                self.write(fill())

        self._open(Naming(**naming), {"size": size}, size=size, build=build, memfd=memfd)

    def _view(self):
        self._check()
        attachment = self._segment.attachment
        return memoryview(attachment.mapping)[attachment.body_offset :]

    def write(self, data):
        self._view()[: len(data)] = data

    def read(self):
        return bytes(self._view()).rstrip(b"\0")
