"""Pickles over a socket, with shared tensors passed as file descriptors."""

import io
import pickle
import socket
from typing import Any

import torch

from ..core.shared_memory import attach, descriptor_of

# Linux passes at most 253 in a message. Further tensors are copied.
MAX_DESCRIPTORS = 250
# Each pickle comes after its length, with which the descriptors travel.
LENGTH_BYTES = 8


class Channel:
    def __init__(self, endpoint: socket.socket) -> None:
        self._socket = endpoint

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object) -> None:
        buffer = io.BytesIO()
        pickler = _Pickler(buffer)
        pickler.dump(message)
        content = buffer.getbuffer()
        # One system call sends all of a short message, so the other end wakes only once.
        sent = socket.send_fds(self._socket, [len(content).to_bytes(LENGTH_BYTES), content], pickler.descriptors)
        if rest := content[sent - LENGTH_BYTES :]:
            self._socket.sendall(rest)

    def receive(self) -> Any:
        length, descriptors, _, _ = socket.recv_fds(self._socket, LENGTH_BYTES, MAX_DESCRIPTORS)
        if not length:
            raise EOFError
        content = bytearray(int.from_bytes(length))
        rest = memoryview(content)
        while rest:
            received = self._socket.recv_into(rest)
            if not received:
                raise EOFError
            rest = rest[received:]
        return _Unpickler(content, descriptors).load()

    def close(self) -> None:
        self._socket.close()


class _Pickler(pickle.Pickler):
    """torch's own pickles are not promised to load under another release, so tensors travel as plain bytes."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.descriptors: list[int] = []

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, torch.Tensor) or (descriptor := descriptor_of(value)) is None:
            return None
        if len(self.descriptors) == MAX_DESCRIPTORS:
            return None
        self.descriptors.append(descriptor)
        return len(self.descriptors) - 1, value.dtype, value.storage_offset(), tuple(value.shape), value.stride()

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        content = None
        if value.numel() and not value.is_meta:
            content = pickle.PickleBuffer(value.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
        return _rebuild, (content, value.dtype, tuple(value.shape), value.device.type)


def _rebuild(content: bytearray | None, dtype: torch.dtype, shape: tuple[int, ...], device: str) -> torch.Tensor:
    if content is None:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(content, dtype=dtype).view(shape)


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytearray, descriptors: list[int]) -> None:
        super().__init__(io.BytesIO(content))
        self._storages = [attach(descriptor) for descriptor in descriptors]

    def persistent_load(self, reference: Any) -> torch.Tensor:
        index, dtype, offset, shape, stride = reference
        return torch.empty(0, dtype=dtype).set_(self._storages[index], offset, shape, stride)
