# mypy: ignore-errors
"""Lets vLLM's OffloadingConnector run without a GPU. It is loaded by vLLM's Python, in the sandbox's image.

Only the CUDA copy is replaced. The scheduler, the LRU manager, metrics and KV events are vLLM's own.
Use it with `kv.offload.extra: {spec_name: MemcpySpec, spec_module_path: memcpy_offload}`.
"""

import time

import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class MemcpyWorker(OffloadingWorker):
    def __init__(self, kv_caches, num_chunks):
        self.device = [t.tensor for t in kv_caches.tensors]
        self.host = [torch.empty((num_chunks, *t.shape[1:]), dtype=t.dtype) for t in self.device]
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
            self._worker = MemcpyWorker(kv_caches, self.num_chunks)
        return self._worker
