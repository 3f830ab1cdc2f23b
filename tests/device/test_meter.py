import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
import pytest

from autotune.builder.config.schema import Device
from autotune.errors import AutotuneError
from autotune.hailo.device import transport
from autotune.hailo.device.faults import DeviceError
from autotune.hailo.device.meter import connect
from autotune.hailo.device.transport import run_session
from autotune.hailo.ssh import is_destination
from tests import project
from tests.standins.hef_builder import build_hef

NEVER = threading.Event()
RUN = ["run", "model.hef"]
# Well short of the device's own timer, which would hide a missed clean-up.
wait_for = partial(project.wait_for, seconds=30)


def meter_on(route, arch=None, dfc=None, **settings):
    return connect(Device(host=route.host, **settings), arch, dfc, NEVER)


def fault_of(action, *args, **options):
    with pytest.raises(DeviceError) as caught:
        action(*args, **options)
    return caught.value.fault.name


def wait_for_inference(device):
    wait_for(lambda: any(call.crc for call in device.calls()))


def leftovers(route):
    """Working folders, and the processes that stand in one."""
    inside = [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(str(route.tmp))]
    return [*route.tmp.glob("autotune.*"), *inside]


def test_measuring(route, device, hef):
    device.configure(speed=0.5, speeds=[1, 0.9])
    meter = meter_on(route, "hailo8", "3.33.0")
    reading = meter.measure(hef, NEVER, runs=2, extras=False)
    assert (meter.runtime, meter.arch, reading.fps, reading.disturbances) == (
        "4.23.0",
        "hailo8",
        [100, 90],
        [],
    )
    assert device.calls()[-1].crc == zlib.crc32(hef.read_bytes())
    wait_for(lambda: not leftovers(route))


@pytest.mark.parametrize(
    ("version", "power"),
    [("4.17.0", None), ("4.18.0", 2.5), ("4.20.0", 2.5), ("4.24.0", None), ("5.0.0", None), ("5.1.1", 2.5)],
)
def test_each_runtime_gets_commands_that_it_takes(local, device, hef, version, power):
    arch = "hailo10h" if version >= "5" else "hailo8"
    device.configure(version=version, arch=arch, power=power)
    hef.write_bytes(build_hef(arch=arch, header_version=0, fps=200.0))
    reading = meter_on(local, batch_size=8).measure(hef, NEVER, runs=1, extras=True)
    assert reading.fps == [200]
    assert reading.extras == {"latency_ms": 45, "temperature_c": 50, **({"power_w": power} if power else {})}


def test_several_inputs_cost_only_the_latency(local, hef):
    hef.write_bytes(build_hef(arch="hailo8", inputs={"a": (8, 8, 3), "b": (8, 8, 1)}))
    reading = meter_on(local).measure(hef, NEVER, runs=1, extras=True)
    assert (reading.fps, reading.extras) == ([100], {"temperature_c": 50})


def test_an_extra_that_hangs_keeps_the_fps(local, device, hef):
    device.configure(fault="hang", fault_argument="benchmark")
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        future = pool.submit(meter_on(local).measure, hef, stop, runs=1, extras=True)
        wait_for(lambda: device.calls()[-1].args[0] == "benchmark")
        stop.set()
    assert future.result().fps == [200]


def test_disturbed_measurements_are_flagged(local, device, hef):
    device.configure(fault="throttling")
    hef.write_bytes(build_hef(arch="hailo8l"))
    slower, hot = meter_on(local, "hailo8l").measure(hef, NEVER, runs=2, extras=False).disturbances
    assert (slower, hot) == ("smaller_chip", "throttling")


@pytest.mark.parametrize(
    "fault",
    [
        *("device_busy", "desc_page_size", "arch_mismatch", "hef_too_new", "strict_versioning", "stall"),
        *("damaged_copy", "invalid_hef", "resources", "overheated", "inference_failed", "no_figure"),
    ],
)
def test_a_failed_run_is_named(local, device, hef, fault):
    device.configure(fault=fault, version="4.20.0")
    assert fault_of(meter_on(local).measure, hef, NEVER, runs=1, extras=False) == fault


def test_nothing_runs_after_a_failure_and_a_retry_works(local, device, hef):
    device.configure(fault="device_busy", fault_calls=1)
    meter = meter_on(local)
    assert fault_of(meter.measure, hef, NEVER, runs=3, extras=True) == "device_busy"
    assert [call.args[0] for call in device.calls()] == ["--version", "fw-control", "run"]
    assert meter.measure(hef, NEVER, runs=1, extras=False).fps == [200]


def test_a_fault_of_one_hef_spares_the_next(local, device, hef):
    device.configure(fault="resources", fault_size=(224, 224))
    meter = meter_on(local)
    assert fault_of(meter.measure, hef, NEVER, runs=1, extras=False) == "resources"
    hef.write_bytes(build_hef(arch="hailo8", inputs={"in": (96, 96, 3)}))
    assert meter.measure(hef, NEVER, runs=1, extras=False).fps == [100]


@pytest.mark.parametrize("fault", ["no_driver", "driver_mismatch", "no_chip"])
def test_connecting_finds_a_broken_set_up(local, device, fault):
    device.configure(fault=fault)
    assert fault_of(meter_on, local) == fault


def test_connecting_checks_the_chip_the_runtime_and_the_tools(local, device, monkeypatch):
    device.configure(version="4.18.0", arch="hailo8l")
    with pytest.raises(AutotuneError, match="Use --arch hailo8l"):
        meter_on(local, "hailo8")
    assert fault_of(meter_on, local, "hailo8l", "3.31.0") == "hef_too_new"
    (device.bin / "hailortcli").write_text("#!/bin/sh\nexit 127\n")
    assert fault_of(meter_on, local) == "no_hailortcli"
    local.tmp.rmdir()
    assert fault_of(meter_on, local) == "no_scratch"
    monkeypatch.setenv("PATH", str(device.bin))
    assert fault_of(run_session, "pi", [["--version"]], b"", 30, NEVER) == "no_ssh"


def test_cleaning_up_ignores_inherited_variables(local, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    monkeypatch.setenv("dir", str(tmp_path / "mine"))
    local.tmp.rmdir()
    assert fault_of(meter_on, local) == "no_scratch"
    assert (tmp_path / "mine").exists()


def test_one_measurement_at_a_time(local, device, hef):
    device.configure(sleep=0.1)
    meters = [meter_on(local) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        readings = list(pool.map(lambda meter: meter.measure(hef, NEVER, runs=1, extras=False), meters))
    runs = [call for call in device.calls() if call.crc]
    assert [reading.fps for reading in readings] == [[200]] * 3
    assert all(first.end <= second.start for first, second in itertools.pairwise(runs))


def test_a_session_from_another_machine_makes_the_device_busy(remote, device, hef):
    device.configure(fault="hang")
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(run_session, remote.host, [RUN], hef.read_bytes(), 60, stop)
        try:
            wait_for_inference(device)
            with pytest.raises(DeviceError, match="another machine"):
                run_session(remote.host, [RUN], hef.read_bytes(), 60, NEVER)
        finally:
            stop.set()


def test_a_timeout_leaves_nothing(route, device, hef):
    program = device.bin / "hailortcli"
    program.write_text(program.read_text().replace("exec ", "") + "exit $?\n")  # a wrapper that forks
    device.configure(fault="hang")
    assert fault_of(run_session, route.host, [RUN], hef.read_bytes(), 1, NEVER) == "no_answer"
    wait_for(lambda: not leftovers(route))


def test_killing_autotune_leaves_nothing(route, device, hef):
    device.configure(fault="hang")
    code = (
        "import sys, threading; from autotune.hailo.device.transport import run_session;"
        f"run_session({route.host!r}, [{RUN}], open(sys.argv[1], 'rb').read(), 600, threading.Event())"
    )
    with subprocess.Popen([sys.executable, "-c", code, hef]) as parent:
        try:
            wait_for_inference(device)
            assert leftovers(route)
        finally:
            parent.kill()
    wait_for(lambda: not leftovers(route))


@pytest.mark.skipif(not shutil.which("dash"), reason="needs dash: a flood of signals can crash bash")
@pytest.mark.parametrize("attempt", range(10))  # the moment to hit is microseconds long
def test_further_signals_do_not_cut_the_clean_up_short(local, device, hef, attempt):
    (device.bin / "sh").symlink_to(shutil.which("dash"))
    device.configure(fault="hang")
    with ThreadPoolExecutor() as pool:
        future = pool.submit(run_session, "local", [RUN], hef.read_bytes(), 60, NEVER)
        wait_for_inference(device)
        shell = os.getpgid(device.calls()[-1].pid)
        with suppress(ProcessLookupError):
            for number in itertools.cycle([signal.SIGTERM, signal.SIGPIPE]):
                os.kill(shell, number)
    assert fault_of(future.result) == "unreachable"
    wait_for(lambda: not leftovers(local))


def test_a_damaged_copy_is_never_run(local, device, hef, monkeypatch):
    send = transport._send
    monkeypatch.setattr(transport, "_send", lambda pipe, payload: send(pipe, payload[::-1]))
    assert fault_of(run_session, "local", [RUN], hef.read_bytes(), 30, NEVER) == "damaged_copy"
    assert device.calls() == []


def test_connection_dropped_during_a_copy(remote, device):
    remote.stall_after = 500_000
    with ThreadPoolExecutor() as pool:
        future = pool.submit(run_session, remote.host, [RUN], bytes(4_000_000), 30, NEVER)
        wait_for(lambda: any(copy.stat().st_size for copy in remote.tmp.glob("autotune.*/model.hef")))
        remote.drop()
    assert fault_of(future.result) == "unreachable"
    wait_for(lambda: not leftovers(remote))
    assert device.calls() == []


def test_connection_dropped_during_a_run(remote, device, hef):
    device.configure(fault="hang", fault_calls=1)
    meter = meter_on(remote)
    with ThreadPoolExecutor() as pool:
        future = pool.submit(meter.measure, hef, NEVER, runs=1, extras=False)
        wait_for_inference(device)
        remote.drop()
    assert fault_of(future.result) == "unreachable"
    wait_for(lambda: not leftovers(remote))
    assert meter.measure(hef, NEVER, runs=1, extras=False).fps == [200]


def test_ssh_never_prompts(remote):
    remote.reachable = False
    assert fault_of(meter_on, remote) == "unreachable"
    remote.reachable = True
    (remote.folder / "user_key").unlink()
    assert fault_of(meter_on, remote) == "ssh_password"
    (remote.folder / "known_hosts").unlink()
    assert fault_of(meter_on, remote) == "ssh_host_key"


def test_a_config_made_for_logging_in_works_and_arguments_stay_text(remote, device):
    with (remote.folder / "ssh_config").open("a") as config:
        config.write("RemoteCommand echo welcome\nRequestTTY force\n")
    words = ["a b", "$HOME", "it's", "*", "; echo"]
    run_session(remote.host, [words], b"", 30, NEVER)
    assert [call.args for call in device.calls()] == [words]


@pytest.mark.parametrize("host", ["", "-V", "-oBatchMode=no", "pi; true", "$(true)", "a b", "pi\n", "`true`"])
def test_a_host_is_never_an_option_or_shell(host):
    with pytest.raises(AutotuneError, match="is not a device"):
        run_session(host, [], b"", 1, threading.Event())


@pytest.mark.parametrize("host", ["local", "pi@my-pi.lan", "ssh://pi@[::1]:2222", "fe80::1%eth0"])
def test_usual_destinations_are_taken(host):
    assert is_destination(host)


def test_hailort_4_20_measures_the_hefs_of_a_newer_dfc_with_a_warning(local, device, hef):
    device.configure(version="4.20.0")
    hef.write_bytes(build_hef(arch="hailo8", compiler_version="3.33.1", fps=200.0))

    meter = meter_on(local, "hailo8", "3.33.1")

    assert [finding.severity for finding in meter.findings()] == ["ok", "warning"]
    assert meter.measure(hef, NEVER, runs=1, extras=False).fps == [200]


def test_nms_over_heads_of_mixed_widths_is_a_fault_of_that_hef(local, hef):
    heads = {"net/conv1": (8, 8, 64), "net/conv2": (8, 8, 80)}
    hef.write_bytes(build_hef(arch="hailo8", outputs=heads, wide_streams=["net/conv2"], nms={}))

    with pytest.raises(DeviceError, match="16 bits") as caught:
        meter_on(local).measure(hef, NEVER, runs=1, extras=False)

    assert caught.value.fault.blame == "hef"
