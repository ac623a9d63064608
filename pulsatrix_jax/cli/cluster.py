"""Join the command's processes through `jax.distributed`."""

import dataclasses
import os
import re
import socket

import jax

from pulsatrix_jax.core import checks

FIRST_PORT, NUM_PORTS = 61440, 4096


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The flags that join several processes into one run."""

    distributed: bool = False
    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    bind_address: str | None = None

    def join(self) -> None:
        """Start `jax.distributed`, if any flag asks for it."""
        given = [x is not None for x in (self.coordinator, self.num_processes, self.process_id)]
        if self.distributed:
            detection = None
        elif all(given):
            count = checks.check_size("num_processes", self.num_processes)
            checks.check_size("process_id", self.process_id, low=0, high=count - 1)
            detection = "deactivate"
        elif any(given) or self.bind_address:
            raise ValueError("give all of --coordinator, --num-processes and --process-id")
        else:
            return
        if self.coordinator is not None and not re.fullmatch(r".+:\d+", self.coordinator):
            raise ValueError(f"coordinator: expected HOST:PORT, got {self.coordinator!r}")
        jax.distributed.initialize(
            self.coordinator,
            self.num_processes,
            self.process_id,
            cluster_detection_method=detection,
            coordinator_bind_address=self._bind_address(),
        )

    def _bind_address(self) -> str:
        """Where process 0 listens. Left to itself, JAX would on every interface."""
        chosen = self.bind_address or os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")
        if address := chosen or self.coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS"):
            return address
        # JAX tells no one the address that it detects, so all processes must agree on its port.
        job = os.environ.get("SLURM_JOB_ID", "0")
        port = os.environ.setdefault("JAX_COORDINATOR_PORT", str(FIRST_PORT + int(job) % NUM_PORTS))
        return f"{os.environ.get('SLURMD_NODENAME') or socket.gethostname()}:{port}"
