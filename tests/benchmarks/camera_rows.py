"""Rows for the CPU that a pipeline of cameras takes, against torch.multiprocessing."""

from __future__ import annotations

from functools import partial

from harness import measure_late

METHOD = (
    "Eight processes send 1080p frames at 30 a second to one that batches them and passes each on, "
    "with an [N,6] array, to a lossless consumer and a slow, lossy one. No model runs. The figure "
    "is the CPU time of every process, the daemon included, over 10 s after a warm-up, for each "
    "frame that the lossless consumer checked. torch.multiprocessing reuses shared tensors that it "
    "sends through queues, as PyTorch's notes advise. It pickles the small arrays."
)

MEASUREMENTS = {"cameras/cpu": partial(measure_late, "camera_pipelines", "rows")}
