"""Tests of loading the VGG16 weights."""

import socket
import time
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

from recontrast import RecontrastError
from recontrast.training.networks.vgg import load_vgg


def test_load_vgg_reports_download_failure_before_preprocessing(run_cli, workspace, tmp_path, monkeypatch):
    def raise_resolution_error(*_, **__):
        raise socket.gaierror("no network in this test")

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(socket, "getaddrinfo", raise_resolution_error)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the hub client's retries
    result = run_cli("train", workspace / "train", "-o", tmp_path / "run")
    [line] = result.stderr.splitlines()
    assert (result.exit_code, "could not be downloaded" in line, "--vgg" in line) == (1, True, True)
    assert not (tmp_path / "run").exists()
    assert constants.HF_HUB_DISABLE_TELEMETRY


def test_load_vgg_accepts_zip_pth_and_rejects_invalid_files(workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = load_vgg(workspace / "vgg.safetensors").state_dict()
    torch.save(expected | {"classifier.0.weight": torch.ones(1)}, "vgg16.pth")
    torch.testing.assert_close(load_vgg("vgg16.pth").state_dict(), expected)
    torch.save({"features.0.weight": torch.ones(1)}, "other.pth")
    (tmp_path / "page.safetensors").write_text("<html>")
    torch.save({"features.0.weight": torch.ones(1)}, "legacy.pth", _use_new_zipfile_serialization=False)
    torch.save({"features.0.weight": SimpleNamespace()}, "object.pth")
    expected_messages = {
        "other.pth": "not loadable as VGG16",
        "page.safetensors": "not loadable as VGG16",
        "legacy.pth": r"legacy format cannot be loaded safely.*download model\.safetensors",
        "object.pth": "not loadable as VGG16.*Weights only load failed",
        "missing/vgg.pth": "no such file",
    }
    for name, expected_message in expected_messages.items():
        with pytest.raises(RecontrastError, match=expected_message):
            load_vgg(name)
