# mypy: ignore-errors
"""Lets vLLM's OffloadingConnector run without a GPU. It is loaded by vLLM's Python, in the sandbox's image.

Only the CUDA copy is replaced. The scheduler, the LRU manager, metrics and KV events are vLLM's own.
Use it with `kv.offload.extra: {spec_name: MemcpySpec, spec_module_path: memcpy_offload}`, or
with `MemcpyTieringSpec` where there is a disk tier.
"""

import time

import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec


class MemcpyWorker(OffloadingWorker):
    def __init__(self, kv_caches, allocate):
        """`allocate` gives a host tensor of bytes, with a row of that size for each block."""
        self.device = [t.tensor.view(torch.int8).view(-1, t.page_size_bytes) for t in kv_caches.tensors]
        self.host = [allocate(t.page_size_bytes) for t in kv_caches.tensors]
        self.done = []

    def _copy(self, job_id, src, src_spec, dst, dst_spec):
        start, size = time.perf_counter(), 0
        for s, d in zip(src_spec.block_ids, dst_spec.block_ids, strict=True):
            for a, b in zip(src, dst, strict=True):
                b[int(d)].copy_(a[int(s)])
                size += a[0].nbytes
        self.done.append(TransferResult(job_id, True, size, time.perf_counter() - start))
        return True

    def submit_store(self, job_id, src_spec, dst_spec):
        return self._copy(job_id, self.device, src_spec, self.host, dst_spec)

    def submit_load(self, job_id, src_spec, dst_spec):
        return self._copy(job_id, self.host, src_spec, self.device, dst_spec)

    def get_finished(self):
        done, self.done = self.done, []
        return done

    def wait(self, job_ids):
        pass


class MemcpySpec(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        assert self.blocks_per_chunk == 1
        if not self._worker:
            self._worker = MemcpyWorker(
                kv_caches, lambda size: torch.empty(self.num_chunks, size, dtype=torch.int8)
            )
        return self._worker


class MemcpyTieringSpec(TieringOffloadingSpec):
    def get_worker(self, kv_caches):
        assert self.blocks_per_chunk == 1
        if not self._worker:
            # The file in /dev/shm, from which vLLM's scheduler process writes to disk.
            self._region = SharedOffloadRegion(
                engine_id=self._engine_id,
                num_chunks=self.num_chunks,
                rank=0,
                kv_bytes_per_chunk=self.kv_bytes_per_chunk,
                cpu_page_size=self.cpu_page_size_per_worker,
            )
            self._worker = MemcpyWorker(kv_caches, self._region.create_next_worker_view)
        return self._worker
