"""GPUs through a fake NVML, and RAPL through a fake /sys."""

import secrets
import threading
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import fake_nvml
from fake_nvml import board, boards, change, plug
from support import eventually
from tacl.config.worker import WorkerConfig
from tacl.core.domain import Energy
from tacl.core.events import EpochDone, WorkerJoined
from tacl.errors import TaclError
from tacl_ops.cli import worker as worker_command
from tacl_workers.devices import cgroup, cpu, cuda, gpu_sensor, late_gpus, meter, nvml
from tacl_workers.devices import usage as usage_module
from tacl_workers.devices.meter import Meter
from tacl_workers.devices.slots import discover
from tacl_workers.devices.usage import Usage
from worker_rig import HOOKED, python


@pytest.fixture(autouse=True)
def _fake_hardware(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_NVML", str(tmp_path / "boards.json"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(nvml, "pynvml", fake_nvml)
    monkeypatch.setattr(cpu, "POWERCAP", tmp_path / "powercap")
    plug()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=100.0, monotonic=lambda: clock.now_s)
    for module in (cpu, gpu_sensor, meter, usage_module):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def uuid():
    """Claims on a GPU hold for the whole machine, and so across tests that run side by side."""
    return secrets.token_hex(8)


def gpus(**config):
    return discover(WorkerConfig(name="h", **config), cpu_workers=0)


def test_a_machine_without_a_driver_has_one_cpu_worker():
    (slot,) = discover(WorkerConfig())
    assert (slot.hardware.device, slot.energy_source) == ("cpu", "estimated at 5 W a core")


def test_gpus_keep_their_identity_when_renumbered_and_a_lost_one_stops_no_other():
    plug(board("h100", "aa"), board("4080", "bb"), board("2080", "cc"), board("l40s", "dd"))
    before = {slot.id: (slot.hardware, slot.env) for slot in gpus()}
    plug(board("h100", "ee", lost=True), *reversed(boards()))
    assert {slot.id: (slot.hardware, slot.env) for slot in gpus()} == before
    hardware, env = before["h-GPU-aa"]
    assert (hardware.name, hardware.memory_gb) == ("nvidia-h100-80gb-hbm3", 85.52)
    assert env == {"CUDA_VISIBLE_DEVICES": "GPU-aa"}
    assert len({hardware.name for hardware, _ in before.values()}) == 4


@pytest.mark.parametrize(("machine", "workers", "classes"), [("h100-mig", 4, 3), ("h200-mig", 5, 4)])
def test_each_mig_slice_is_a_worker(machine, workers, classes):
    plug(board(machine, "aa"))
    found = gpus()
    assert [slot.env["CUDA_VISIBLE_DEVICES"] for slot in found] == [f"MIG-aa-{n}" for n in range(workers)]
    assert len({slot.hardware.name for slot in found}) == classes and all(slot.hardware.sliced for slot in found)
    assert sum(slot.host_memory_gb for slot in found) == pytest.approx(cpu.memory_bytes() / 1e9, abs=0.1)


@pytest.mark.parametrize(("visible", "chosen"), [("1", ["bb"]), ("GPU-aa, 0", ["aa"]), ("", []), ("-1", [])])
def test_only_visible_gpus_are_offered(monkeypatch, visible, chosen):
    plug(board("h100", "aa"), board("h100", "bb"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [slot.id[-2:] for slot in gpus()] == chosen


def test_hardware_that_is_not_there_is_named():
    plug(board("h100", "aa"))
    with pytest.raises(TaclError, match="no GPU '3'; it has 0: GPU-aa"):
        gpus(gpus=(3,))
    with pytest.raises(TaclError, match="cannot use core 9999"):
        gpus(cores=(9999,))


@pytest.mark.parametrize(
    ("workers", "suffix", "cores"),
    [(1, "8c", [0, 1, 2, 3, 4, 5, 6, 7]), (3, "2c", [4, 5]), (16, "0.5c", [0, 1, 2, 3, 4, 5, 6, 7])],
)
def test_cpu_workers_get_equal_shares(monkeypatch, workers, suffix, cores):
    monkeypatch.setattr(cpu, "allowed_cores", lambda: list(range(8)))
    monkeypatch.setattr(cgroup, "quota_cores", lambda: 64.0)
    found = discover(WorkerConfig(memory=48 * 10**9), workers)
    (hardware,) = {slot.hardware for slot in found}
    assert (hardware.name.rpartition("-")[2], hardware.memory_gb) == (suffix, 48 / workers)
    assert list(found[-1].cores) == cores


def test_numbers_of_visible_gpus_of_several_kinds_mean_what_cuda_means(monkeypatch):
    plug(board("2080", "aa"), board("h100", "bb"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert [slot.id[-2:] for slot in gpus()] == ["aa"]
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    with monkeypatch.context() as patch:
        patch.setattr(cuda, "visible_uuids", lambda: ("GPU-bb",))
        assert [slot.id[-2:] for slot in gpus()] == ["bb"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    with pytest.raises(TaclError, match="write UUIDs there"):
        gpus()


@pytest.mark.parametrize(
    "files",
    [
        {"membership": "0::/pod/own", "pod/cpu.max": "50000 100000", "pod/own/cpu.max": "max 100000"}
        | {"memory.max": "500000000"},
        {"membership": "4:memory:/job/step\n2:cpu,cpuacct:/docker/1\n0::/", "cpu/cpu.cfs_quota_us": "50000"}
        | {"cpu/cpu.cfs_period_us": "100000", "memory/job/memory.limit_in_bytes": "500000000"}
        | {"memory/job/step/memory.limit_in_bytes": "9223372036854771712"},
    ],
    ids=["version 2", "version 1"],
)
def test_a_containers_limits_size_its_workers(tmp_path, monkeypatch, files):
    monkeypatch.setattr(cgroup, "ROOT", tmp_path)
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "membership")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    (slot,) = discover(WorkerConfig())
    assert (slot.hardware.name[-5:], slot.hardware.memory_gb, slot.defaults) == ("-0.5c", 0.5, {"OMP_NUM_THREADS": "1"})


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, Energy(measured_j=3000)),
        ({"joules": None}, Energy(measured_j=3000)),
        ({"joules": None, "watts": None}, Energy(estimated_j=0.6 * 700 * 10)),
        ({"processes": [{"pid": 123}]}, Energy(estimated_j=3000)),
        ({"use": 90}, Energy(estimated_j=3500 - 700)),
    ],
    ids=["counter", "power only", "no sensor", "shared with another program", "never seen idle"],
)
def test_a_gpu_leg_is_charged_what_it_adds_to_idle_and_says_how_that_is_known(clock, facts, expected):
    plug(board("h100", "aa", **{"watts": 50.0, "used_mib": 500} | facts))
    (slot,) = gpus()
    usage = Usage(slot, cpu_s=lambda: 0.0)
    readings = {"watts": 650.0, "joules": 1e6 + 3500}
    change(used_mib=1500, **{name: value for name, value in readings.items() if name not in facts})
    clock.now_s += 10
    usage.close()
    assert usage.energy == expected


def test_a_counter_that_moves_in_steps_or_is_reset_adds_nothing_false(clock):
    plug(board("h100", "aa", watts=50.0, joules=1000.0))
    (slot,) = gpus()
    usage = Usage(slot, cpu_s=lambda: 0.0)
    for joules in (1000, 1100, 1100, 1200, 5):
        change(joules=joules)
        clock.now_s += 1
        slot.meters[1].sample_if_due()
    assert usage.energy == Energy()


def test_a_board_that_was_still_warm_at_the_start_does_not_make_work_free(clock):
    plug(board("h100", "aa", watts=400.0, joules=1000.0))
    (slot,) = gpus()
    usage = Usage(slot, cpu_s=lambda: 0.0)
    for watts, joules in [(400, 1070), (70, 1140), (300, 1440), (300, 1740)]:
        change(watts=watts, joules=joules)
        clock.now_s += 1
        slot.meters[1].sample_if_due()
    assert usage.energy == Energy(measured_j=2 * 230)


def test_mig_slices_divide_the_boards_energy_as_an_estimate_and_add_their_cpu_share(clock):
    plug(board("h100-mig", "aa", watts=50.0))
    large, _, small, _ = gpus()
    usages = [Usage(large, cpu_s=lambda: clock.now_s - 100), Usage(small, cpu_s=lambda: 0.0)]
    change(joules=1e6 + 4500)
    clock.now_s += 10
    for usage in usages:
        usage.close()
    assert [usage.energy.estimated_j for usage in usages] == pytest.approx([3000 + 5 * 10, 1000])
    assert not any(usage.energy.measured_j for usage in usages)


def test_rapl_is_shared_by_cpu_time_across_a_wrap_once_idle_is_known(tmp_path, monkeypatch, clock):
    machine = SimpleNamespace(busy_s=0.0, joules=900.0, legs_s=[0.0, 0.0])
    monkeypatch.setattr(cpu, "machine_busy_s", lambda: machine.busy_s)

    def pass_time(seconds, watts, legs_s=(0, 0), others_s=0):
        clock.now_s += seconds
        machine.joules += watts * seconds
        machine.busy_s += sum(legs_s) + others_s
        machine.legs_s = [total + more for total, more in zip(machine.legs_s, legs_s, strict=True)]
        for zone, name in {"0": "package-0", "0:0": "core", "1": "psys"}.items():
            (folder := tmp_path / "powercap" / f"intel-rapl:{zone}").mkdir(parents=True, exist_ok=True)
            (folder / "name").write_text(name)
            (folder / "max_energy_range_uj").write_text("999999999")
            (folder / "energy_uj").write_text(str(round(machine.joules % 1000 * 1e6)))

    pass_time(0, 0)
    shared = Meter(cpu.CpuSensor(watts_per_core=5))
    early = shared.open(lambda: machine.legs_s[0])
    pass_time(1, 30, legs_s=(1, 0))
    shared.close(early)
    assert early.energy == Energy(estimated_j=5)
    pass_time(2, 10)
    first, second = shared.open(lambda: machine.legs_s[0] - 1), shared.open(lambda: machine.legs_s[1])
    pass_time(4, 60, legs_s=(4, 2), others_s=4)
    shared.close(first)
    assert (first.energy.measured_j, second.energy.measured_j) == pytest.approx((80, 40))


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(0.001, 100))))
def test_legs_that_come_and_go_add_up_to_the_meter(steps):
    work, accounts, closed = [0.0] * 4, {}, []
    shared = Meter(SimpleNamespace(take=lambda work, legs: Energy(measured_j=7 * work)))
    for leg, more in [*steps, *((leg, 0) for leg in range(4))]:
        if leg in accounts:
            work[leg] += more
            shared.close(account := accounts.pop(leg))
            closed.append(account.energy.measured_j)
        else:
            accounts[leg] = shared.open(lambda leg=leg, start=work[leg]: work[leg] - start)
    assert sum(closed) == pytest.approx(7 * sum(work))


def test_no_power_limit_is_touched_unless_the_operator_lists_it(rig, uuid):
    plug(board("h100", uuid))
    rig.start(worker={"gpus": [0], "cpu_workers": 0}, command='echo $CUDA_VISIBLE_DEVICES > "$TACL_OUT/gpu"')
    assert (rig.train()[1] / "gpu").read_text() == f"GPU-{uuid}\n"
    assert '300 W is not among the "power_limits"' in rig.end(rig.leg(power_limit_w=300.0)).error
    rig.close()
    assert "times_set" not in boards()[0]


@pytest.mark.parametrize(
    ("machine", "facts", "offered"),
    [("h100", {}, (200, 300)), ("2080", {}, (200,)), ("h100", {"root": False}, ()), ("h100-mig", {}, ())],
)
def test_only_limits_that_can_be_set_are_offered(tmp_path, machine, facts, offered):
    plug(board(machine, "aa", **facts))
    slot = gpus(power_limits=(300.0, 100.0, 200.0, 900.0))[0]
    slot.prepare(tmp_path)
    assert slot.hardware.power_limits_w == offered


def test_a_limit_changes_at_an_epoch_boundary_and_the_operators_own_comes_back(rig, uuid):
    plug(board("h100", uuid, limit_w=600))
    rig.start(worker={"gpus": [0], "cpu_workers": 0, "power_limits": [300, 400]}, command=python(HOOKED))
    rig.hold(0)
    rig.hold(1)
    leg = rig.leg(3, power_limit_w=300.0)
    rig.send(replace(leg, power_limit_w=400.0))
    rig.written("in-0")
    rig.release(0)
    rig.written("in-1")
    assert boards()[0]["limit_w"] == 400
    rig.release(1)
    rig.end(leg)
    assert [event.power_limit_w for event in rig.events(EpochDone)][1:] == [400, 400]
    assert boards()[0]["limit_w"] == 600


@pytest.mark.parametrize("guard_dies_too", [False, True])
def test_a_limit_is_restored_after_kill_9(rig, uuid, guard_dies_too):
    plug(board("h100", uuid, limit_w=600))
    (path := rig.folder / "path").mkdir()
    (path / "pynvml.py").symlink_to(fake_nvml.__file__)
    env = {"PYTHONPATH": str(path)}
    rig.configure({"gpus": [0], "cpu_workers": 0, "power_limits": [300]}, command="echo $$ > pids; exec sleep 600")
    process = rig.spawn(env)
    rig.leg(power_limit_w=300.0)
    rig.pids(1)
    assert boards()[0]["limit_w"] == 300
    if guard_dies_too:
        (agent := psutil.Process(process.pid)).suspend()
        agent.children()[0].kill()
    process.kill()
    if guard_dies_too:
        rig.configure({"gpus": [0], "cpu_workers": 0}, command="true")
        rig.spawn(env)
    eventually(lambda: boards()[0]["limit_w"] == 600)


def test_a_gpu_that_comes_late_joins_the_pool(rig, uuid, monkeypatch):
    monkeypatch.setattr(late_gpus, "LOOK_S", 0.02)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("tacl.system.logs.configure", lambda part: None)
    monkeypatch.setattr(worker_command, "until_signalled", lambda: rig.stop)
    plug(board("h100", uuid, lost=True))
    (rig.folder / "tacl.toml").write_text(f'redis = "{rig.url}"\nworker.name = "host"')
    rig.thread = threading.Thread(target=worker_command.worker, args=(rig.folder / "tacl.toml",), daemon=True)
    rig.thread.start()
    eventually(lambda: rig.events(WorkerJoined))
    change(lost=False)
    eventually(lambda: f"host-GPU-{uuid}" in [each.worker.id for each in rig.events(WorkerJoined)])
