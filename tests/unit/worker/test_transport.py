"""Messages between pytest and a worker."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from pytest_moeperf.core.shared_memory import shared_empty
from pytest_moeperf.worker.transport import LENGTH_BYTES, Channel


@pytest.mark.parametrize("size", [1, 1 << 20])
def test_messages_of_any_length_arrive_in_order_with_their_shared_tensors(size):
    copied, shared = torch.arange(size), shared_empty((3,), torch.int32).fill_(7)
    ours, theirs = socket.socketpair()
    with closing(Channel(ours)) as sender, closing(Channel(theirs)) as receiver, ThreadPoolExecutor(1) as thread:
        for number in range(2):
            thread.submit(sender.send, (number, copied, shared))
        for number in range(2):
            message = receiver.receive()
            assert (message[0], torch.equal(message[1], copied), message[2].tolist()) == (number, True, [7] * 3)


def test_a_message_that_is_cut_short_is_the_end_of_the_channel():
    ours, theirs = socket.socketpair()
    with ours:
        ours.sendall((100).to_bytes(LENGTH_BYTES) + b"too few")
    with closing(Channel(theirs)) as receiver, pytest.raises(EOFError):
        receiver.receive()
