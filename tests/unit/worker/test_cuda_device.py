"""The timer and the monitor of a GPU, on a fake card."""

from types import SimpleNamespace

import pynvml
import pytest

from pytest_moeperf.core.row import DeviceState
from pytest_moeperf.worker.devices import cuda as device


class FakeCard:
    """A stream with its own clock, in cycles of a nanosecond. Work starts when queued, or when the stream is free."""

    def __init__(self):
        self.host = self.free_at = self.evictions = 0

    def queue(self, duration, launch=5_000):
        self.host += launch
        self.free_at = max(self.free_at, self.host) + duration

    def wait(self):
        self.host = max(self.host, self.free_at)

    def evict(self):
        self.evictions += 1
        self.queue(40_000)

    def event(self, enable_timing):
        def record():
            self.queue(0)
            event.at = self.free_at

        event = SimpleNamespace(record=record, synchronize=self.wait)
        event.query, event.elapsed_time = lambda: event.at <= self.host, lambda end: (end.at - event.at) / 1e6
        return event


@pytest.fixture
def card(monkeypatch):
    fake = FakeCard()
    cuda = SimpleNamespace(Event=fake.event, _sleep=fake.queue)
    cuda.get_device_properties = lambda _: SimpleNamespace(L2_cache_size=1)
    monkeypatch.setattr(
        device, "torch", SimpleNamespace(cuda=cuda, zeros=lambda *_, **__: SimpleNamespace(sum=fake.evict))
    )
    return fake


@pytest.mark.parametrize("cold", [True, False])
def test_launch_gaps_and_the_flush_stay_outside_the_samples(card, cold):
    timer = device.Cuda()
    samples = [timer.time(lambda: [card.queue(10_000, launch=400_000) for _ in range(3)], cold)[0] for _ in range(50)]
    assert samples == pytest.approx([30e-6] * 50)
    assert timer.state().launches_hidden
    assert card.evictions >= 50 if cold else card.evictions == 0


def test_a_call_that_waits_for_the_card_is_timed_with_its_gaps_and_says_so(card):
    timer = device.Cuda()
    samples = [timer.time(lambda: (card.queue(10_000), card.wait(), card.queue(10_000)), False)[0] for _ in range(3)]
    assert samples == pytest.approx([30e-6] * 3)
    assert not timer.state().launches_hidden


def test_the_floor_is_what_a_pair_of_events_takes_even_after_a_call_that_waits(card, monkeypatch):
    queue = card.queue
    monkeypatch.setattr(card, "queue", lambda duration, launch=5_000: queue(duration or 2_000, launch))
    timer = device.Cuda()
    timer.time(lambda: (card.queue(10_000), card.wait()), False)
    assert timer.state() == DeviceState(launches_hidden=False, timer_floor_seconds=pytest.approx(2e-6))


def test_throttling_in_any_block_is_recorded(monkeypatch):
    reasons = iter([0x1, 0x4 | 0x20, 0x2])
    for name, answer in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": str,
        "nvmlSystemGetDriverVersion": lambda: "580.1",
        "nvmlDeviceGetClockInfo": lambda *_: 1980,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda _: next(reasons),
    }.items():
        monkeypatch.setattr(pynvml, name, answer)
    monitor = device.ClockMonitor("GPU-0")
    for _ in range(3):
        monitor.read()
    assert monitor.state(DeviceState()).throttled == ["power cap", "thermal"]
    assert monitor.state(DeviceState()).sm_clock_mhz == 1980


@pytest.mark.parametrize(
    ("built_for", "driver", "advice"),
    [(None, (13, 0), "--moe-python"), ("13.0", (12, 4), "update the NVIDIA driver"), ("12.8", (12, 4), "nvidia-smi")],
)
def test_the_blame_for_an_unusable_gpu_goes_where_it_belongs(built_for, driver, advice):
    assert advice in device.why_torch_has_no_gpu("2.14", built_for, driver)
