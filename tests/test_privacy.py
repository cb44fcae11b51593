"""Tests that synthesis uses no network and does not require torch."""

import json
import os
import subprocess
import sys

PROGRAM = """
import json, os, sys

events = {"network": [], "telemetry_disabled": []}

def record_event(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        events["network"].append(event)
        raise RuntimeError("no network in this test")
    if event == "import" and arguments[0].startswith("onnxruntime"):
        events["telemetry_disabled"].append(os.environ.get("ORT_DISABLE_TELEMETRY"))

sys.addaudithook(record_event)
import recontrast, recontrast.cli.main, recontrast.inference.demo

synthesis = recontrast.synthesize(t1=sys.argv[1], model=sys.argv[2])
recontrast.score(sys.argv[1], synthesis["t2"])
synthesis.save(sys.argv[3], "p01")
print(json.dumps(events | {"modules": sorted({name.split(".")[0] for name in sys.modules})}))
"""


def run_python(program, *arguments, **environment):
    base_environment = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_"))}
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, env=base_environment | environment, capture_output=True, text=True)


def test_synthesize_uses_no_telemetry_network_or_torch(t1_file, model, tmp_path):
    (home := tmp_path / "home").mkdir()
    result = run_python(
        PROGRAM, t1_file, model.path, tmp_path / "out", HOME=str(home), MPLCONFIGDIR=str(tmp_path / "mpl")
    )
    assert result.returncode == 0, result.stderr
    events = json.loads(result.stdout)
    assert set(events["telemetry_disabled"]) == {"1"}
    assert events["network"] == []
    assert not {"torch", "lightning_fabric", "onnx"} & set(events["modules"])
    assert not list(home.rglob("*"))  # no telemetry device ID or event queue


def test_train_without_extra_prints_install_hint(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from recontrast.cli.main import main; main()"
    result = run_python(program, "train", tmp_path, "-o", tmp_path / "run")
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.endswith('pip install ".[train]"')
