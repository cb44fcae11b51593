"""Device and precision selection, and communication between the ranks of a run."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning_fabric.strategies import DDPStrategy

from recontrast.errors import RecontrastError, UsageError
from recontrast.utils.resources import get_cpu_count


def make_fabric(device: str = "auto", precision: str = "auto", device_count: int | None = None) -> Fabric:
    """Create a `Fabric` without launching it.

    Args:
        device: `cpu`, `cuda`, or `cuda:N` to use the GPUs from index N. `auto` selects CUDA if it is available.
        precision: `bf16` or `fp32`. `auto` selects bf16 if the device supports it natively.
        device_count: The number of processes per node. Defaults to the number that torchrun or srun started, or 1.
    """
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    first_device = {"auto": next(iter(gpus), "cpu"), "cuda": "cuda:0"}.get(device, device)
    if first_device not in ("cpu", *gpus):
        raise UsageError(f"device (--device) must be one of: {', '.join(('auto', 'cpu', *gpus))}; got {device!r}")
    if precision not in ("auto", "bf16", "fp32"):
        raise UsageError(f"precision (--precision) must be one of: auto, bf16, fp32; got {precision!r}")
    is_cpu = first_device == "cpu"
    cluster, node_count, process_count = _detect_cluster(device_count)
    device_indices = range(get_cpu_count()) if is_cpu else range(gpus.index(first_device), len(gpus))
    if not 1 <= process_count <= len(device_indices):
        raise UsageError(
            f"devices (--devices) must be in [1, {len(device_indices)}] for {first_device}, got {process_count}"
        )
    use_bf16 = precision == "bf16" or (precision == "auto" and _has_native_bf16(first_device))
    is_distributed = node_count * process_count > 1
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    return Fabric(
        accelerator="cpu" if is_cpu else "cuda",
        devices=process_count if is_cpu else list(device_indices[:process_count]),
        num_nodes=node_count,
        # An update uses only one path of each discriminator, and runs a generator twice before one backward pass.
        strategy=DDPStrategy(find_unused_parameters=True, forward_sync_buffers=False) if is_distributed else "auto",
        plugins=[cluster],
        precision="bf16-mixed" if use_bf16 else "32-true",
    )


def all_gather[T](fabric: Fabric, value: T) -> list[T]:
    """Return the `value` of every rank, in rank order. Every rank must call this."""
    values = [value] * fabric.world_size
    if fabric.world_size > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def is_rank_zero() -> bool:
    """Return whether this process has rank 0 or is not part of a process group."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not is_distributed or torch.distributed.get_rank() == 0


@contextmanager
def translate_distributed_errors() -> Iterator[None]:
    """Re-raise communication failures between ranks as `RecontrastError`."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.distributed.DistError) or "gloo" in str(error):  # Gloo raises a plain RuntimeError
            raise RecontrastError("lost the connection to another rank of this run; continue with --resume") from error
        raise


def _detect_cluster(requested_count: int | None) -> tuple[ClusterEnvironment, int, int]:
    """Return the launcher's environment, the node count and the process count per node."""
    cluster: ClusterEnvironment
    if TorchElasticEnvironment.detect():
        cluster = TorchElasticEnvironment()
        process_count = int(os.environ["LOCAL_WORLD_SIZE"])
    # Only srun sets this variable. Fabric's detection also matches a plain sbatch script, and then blocks indefinitely.
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        if "SLURM_NTASKS_PER_NODE" not in os.environ:
            raise UsageError("srun started several tasks without --ntasks-per-node; set it to the devices per node")
        cluster = SLURMEnvironment()
        process_count = int(os.environ["SLURM_NTASKS_PER_NODE"])
    else:
        return LightningEnvironment(), 1, 1 if requested_count is None else requested_count
    if requested_count not in (None, process_count):
        raise UsageError(
            f"devices (--devices) must be omitted or equal the launcher's {process_count} processes per node, "
            f"got {requested_count}"
        )
    return cluster, cluster.world_size() // process_count, process_count


def _has_native_bf16(device: str) -> bool:
    """Return whether `device` has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device != "cpu":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
